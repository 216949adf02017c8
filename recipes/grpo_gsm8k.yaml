# GRPO with LoRA on Llama-3.1-8B-Instruct, rewarded for the right number on grade-school maths.
model:
  name: meta-llama/Llama-3.1-8B-Instruct  # gated: accept the licence on the hub first
objective: grpo
method: lora
data:
  path: openai/gsm8k
  config: main
  max_length: 384
rl:
  system_prompt: 'Think step by step. End with a line of the form "#### 42", which has only the number.'
  reward: [pattern]
  pattern: '####\s*\$?(-?[\d,]*\d)'
  group_size: 8
  max_tokens: 512
eval:
  split: test
  size: 256
  every: 50steps
train:
  global_batch_size: 16
  steps: 300
  schedule: constant
  warmup: 10steps
