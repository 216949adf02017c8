# One GPU.
device_type: cuda
nodes: 1
devices_per_node: 1
