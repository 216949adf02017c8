# The nodes and GPUs of the Slurm allocation.
device_type: cuda
