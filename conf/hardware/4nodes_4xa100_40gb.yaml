# Four machines with four A100 40GB each.
device_type: cuda
nodes: 4
devices_per_node: 4
gpu_model: a100_40gb
