# One CPU process.
device_type: cpu
devices_per_node: 1
