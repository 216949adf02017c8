# LoRA of Qwen3-VL-8B on conversations about photos. Its processor needs torchvision.
model:
  name: Qwen/Qwen3-VL-8B-Instruct
  media: [image]  # so that a plan counts the tower before the data is read
method: lora
data:
  path: HuggingFaceH4/llava-instruct-mix-vsft
  limit: 20000
  max_image_tokens: 1024
  max_length: 2048
eval:
  every: 100steps
train:
  global_batch_size: 32
  epochs: 1
  lr: 2e-4
  warmup: 3%
