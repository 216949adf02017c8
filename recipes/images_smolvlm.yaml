# Teach a 256M model to read a made-up code of coloured shapes. Minutes on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
method: lora
data:
  path: shipped:signals.jsonl  # examples/signals.py draws them
  max_image_tokens: 128  # one tile, where the processor would make 17
  max_length: 256
eval:
  size: 24
  score: exact  # for `launch eval`
  max_tokens: 20
train:
  global_batch_size: 4
  steps: 90
  lr: 1e-3
  warmup: 10%
