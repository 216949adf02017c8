# QLoRA of Llama-2-7B on the Guanaco conversations. Fits one 16 GB card.
model:
  name: meta-llama/Llama-2-7b-hf  # gated: accept the licence on the hub first
method: qlora
lora:
  r: 64
  alpha: 16
data:
  path: timdettmers/openassistant-guanaco
  max_length: 512
eval:
  every: 50steps
train:
  global_batch_size: 32
  steps: 300
  lr: 2e-4
  schedule: cosine
  warmup: 10%
  clip: 0.3
