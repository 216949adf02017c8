# A mapper and a language model, under ZeRO-2 with the optimizer in host RAM.
task:
  target: task.py:PrefixCaptioning
strategy: zero2
offload: optimizer
eval:
  every: 50steps
train:
  global_batch_size: 48
  steps: 200
  lr: 1e-3
  schedule: constant
