# The same model and length without the mask.
defaults: [broken]
task:
  args:
    dense_mask: false
precision: auto
