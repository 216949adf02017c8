"""The host's memory, disks and limits."""

from launcher.failures.cause import Cause, Role

MORE_SHARED_MEMORY = "Enlarge it; in Docker, with --shm-size=8g or --ipc=host."
HOST_MEMORY = Cause(
    "host-memory",
    r"DefaultCPUAllocator: can't allocate memory|\bMemoryError\b|Cannot allocate memory|std::bad_alloc"
    r"|oom[-_]kill(er| event|:)|Out of memory: Kill|Out Of Memory|OUT_OF_MEMORY|Exceeded job memory limit",
    "Host RAM ran out, not GPU memory.",
    "If each rank loads a whole copy of the model, shard it while loading (zero.Init, fsdp_cpu_ram_efficient_loading). "
    "Otherwise offload less, or give the job more RAM. A smaller batch or more GPUs will not help.",
    fix_here="Give the job more RAM, or resume with offload=none or fewer devices on each node.",
)

CAUSES = (
    Cause(
        "memory-map-limit",
        r"unable to mmap \d+ bytes from file.*Cannot allocate memory",
        "A file cannot be mapped: the job is at its limit on virtual memory, or on the number of maps.",
        "Raise `ulimit -v` or vm.max_map_count, or give the job more RAM.",
    ),
    HOST_MEMORY,
    Cause(
        "shared-memory",
        r"[Bb]us error|SIGBUS|unable to (write to|allocate shared|open shared).*(torch_|shm)"
        r"|(shared memory segment|failed to extend) /dev/shm",
        "/dev/shm is too small.",
        MORE_SHARED_MEMORY,
        fix_here=MORE_SHARED_MEMORY,
    ),
    Cause(
        "disk-full",
        r"No space left on device|Disk quota exceeded|File too large|PytorchStreamWriter failed"
        r"|unexpected pos \d+ vs \d+",
        "The disk, or the quota on it, is full.",
        "Free space or move the folder, and keep fewer checkpoints.",
        fix_here="Free some space or move the run folder; checkpoint.keep=1 needs less. Earlier checkpoints are whole.",
    ),
    Cause(
        "too-many-open-files",
        r"Too many open files|received 0 items of ancdata",
        "The process ran out of file descriptors.",
        "Raise `ulimit -n`, or use fewer loader workers.",
        fix_here="Raise `ulimit -n`, and resume.",
    ),
    Cause(
        "too-many-threads",
        r"can't start new thread|Thread creation failed",
        "The job has reached its limit on processes and threads.",
        "Set OMP_NUM_THREADS low, use fewer workers, or raise `ulimit -u` or the container's pids limit.",
        fix_here="Raise `ulimit -u` or the container's pids limit, and resume.",
    ),
    Cause(
        "permission-denied",
        r"PermissionError: \[Errno 13\]|Read-only file system",
        "The job may not write or read that path.",
        "Choose a folder of your own. For caches, set HF_HOME, TRITON_CACHE_DIR or TORCH_EXTENSIONS_DIR.",
    ),
    Cause(
        "stale-file-handle",
        r"Stale file handle",
        "A file on a network file system was replaced while this rank had it open.",
        "Put TRITON_CACHE_DIR and other caches on each node's own disk, and let one rank prepare the data.",
    ),
    Cause(
        "worker-died",
        r"DataLoader worker \(pid.*\) (exited unexpectedly|is killed by signal)",
        "A worker of the data loader died with no error of its own.",
        "Use fewer workers, which takes less RAM. With num_workers=0, any other error shows itself.",
        role=Role.SYMPTOM,
    ),
)
