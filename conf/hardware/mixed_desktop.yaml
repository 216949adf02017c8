# A desktop with four different GeForce cards and 8 GB of RAM.
device_type: cuda
nodes: 1
gpu_model: [rtx_3070, rtx_3080, rtx_3070ti, rtx_3080ti]
gpu_used_gib: [1, 0, 0, 0]  # the first card drives the display
host_ram_gib: 8
