# Llama-3.2-1B learns from Llama-3.1-8B-Instruct, on chat answers of which it samples half itself.
model:
  name: meta-llama/Llama-3.2-1B-Instruct  # both are gated: accept the licences on the hub first
teacher: meta-llama/Llama-3.1-8B-Instruct
objective: distill
method: full
distill:
  on_policy: 0.5
data:
  path: HuggingFaceH4/ultrachat_200k
  split: train_sft
  limit: 20000
  max_length: 2048
rl:
  max_tokens: 512
eval:
  every: 100steps
train:
  global_batch_size: 32
  warmup: 3%
