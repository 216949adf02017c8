# Full fine-tuning of Gemma-2-2B on questions and answers. Point data.path at your own CSV.
model:
  name: google/gemma-2-2b-it  # gated: accept the licence on the hub first
method: full
kl:
  beta: 0.1  # against a frozen copy of the starting weights
data:
  path: openai/gsm8k
  config: main
  max_length: 512
eval:
  every: 100steps
train:
  global_batch_size: 32
  epochs: 2
  lr: 1e-5
  warmup: 5%
  optimizer: adamw
