# Direct preference optimisation of a small chat model. Add model.adapter=RUN to go on from your own SFT run.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
method: lora
objective: dpo
dpo:
  beta: 0.1
data:
  path: HuggingFaceH4/ultrafeedback_binarized
  split: train_prefs
  limit: 4000
  max_length: 1024
eval:
  every: 50steps
train:
  global_batch_size: 16
  epochs: 1
  lr: 2e-5
  warmup: 10%
