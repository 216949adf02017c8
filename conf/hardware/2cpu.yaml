# Two CPU processes: every strategy really runs on them.
device_type: cpu
nodes: 1
devices_per_node: 2
