# One machine with eight A100 40GB.
device_type: cuda
nodes: 1
devices_per_node: 8
gpu_model: a100_40gb
