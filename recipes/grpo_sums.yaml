# GRPO that teaches a 135M model to end its answer on the right sum. Minutes on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
objective: grpo
method: lora
data:
  path: shipped:sums.jsonl
  max_length: 64
rl:
  reward: [pattern]
  pattern: '\d+'
  max_tokens: 16
  eval_samples: 4
eval:
  size: 16
  every: 8steps
train:
  global_batch_size: 4
  steps: 16
  lr: 3e-4
  schedule: constant
