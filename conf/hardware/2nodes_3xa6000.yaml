# Two machines with three RTX A6000 each.
device_type: cuda
nodes: 2
devices_per_node: 3
gpu_model: a6000
