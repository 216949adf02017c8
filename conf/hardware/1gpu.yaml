# One GPU.
device_type: cuda
devices_per_node: 1
