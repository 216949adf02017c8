# LoRA of Llama-3.2-1B on plain text. Point data.path at your own .txt file.
model:
  name: meta-llama/Llama-3.2-1B  # gated: accept the licence on the hub first
method: lora
data:
  path: Salesforce/wikitext
  config: wikitext-2-raw-v1
  max_length: 128
eval:
  every: 100steps
train:
  global_batch_size: 32
  epochs: 1
  lr: 2e-4
  warmup: 5%
