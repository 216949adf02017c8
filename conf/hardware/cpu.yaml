# One CPU process.
device_type: cpu
nodes: 1
devices_per_node: 1
