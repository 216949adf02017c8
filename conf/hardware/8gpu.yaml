# 8 GPUs in one machine.
device_type: cuda
nodes: 1
devices_per_node: 8
