# QLoRA of Llama-3.1-70B-Instruct on chat conversations. Sharded wherever one card cannot hold it.
defaults: [lora_llama8b]
model:
  name: meta-llama/Llama-3.1-70B-Instruct  # gated: accept the licence on the hub first
method: qlora
train:
  lr: 1e-4
  clip: 0.3
