# LoRA of Llama-3.1-8B-Instruct on chat conversations.
model:
  name: meta-llama/Llama-3.1-8B-Instruct  # gated: accept the licence on the hub first
method: lora
data:
  path: HuggingFaceH4/ultrachat_200k
  split: train_sft
  limit: 20000
  max_length: 2048
eval:
  every: 100steps
train:
  global_batch_size: 32
  epochs: 1
  lr: 2e-4
  warmup: 3%
