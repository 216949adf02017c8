# 4 GPUs in one machine.
device_type: cuda
devices_per_node: 4
