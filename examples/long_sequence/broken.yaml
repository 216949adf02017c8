# One dense attention mask of 29 GiB: refused before launch, however many GPUs there are.
task:
  target: task.py:LongSequence
  args:
    dense_mask: true
    length: 88000
precision: fp32
train:
  global_batch_size: 16
  steps: 200
  lr: 3e-4
