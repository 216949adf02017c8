# Two CPU processes: every strategy really runs on them.
device_type: cpu
devices_per_node: 2
