"""NCCL, the network, and ranks that disagree or lose each other."""

from launcher.failures.cause import Cause, Role

CAUSES = (
    Cause(
        "too-many-processes",
        r"invalid device ordinal|Duplicate GPU detected",
        "A process asks for a GPU that it does not see, or two took the same one.",
        "Start one launcher on each node, with one process for each GPU, and choose the card by the local rank. "
        "Under Slurm, use --gpus-per-node, since --gpus-per-task hides the other cards.",
    ),
    Cause(
        "port-in-use",
        r"EADDRINUSE|[Aa]ddress already in use",
        "The rendezvous port is taken: by another job, by what is left of an earlier one, or by a second launcher.",
        "Choose another port (--master_port, --main_process_port), or end the old processes.",
        fix_here="End what holds it, or give torchrun.sh another port after the head's address.",
    ),
    Cause(
        "rendezvous",
        r"Rendezvous(Timeout|Connection)Error|client socket has (timed out|failed to connect to any)"
        r"|Timed out after \d+ seconds waiting for clients|Timed out initializing process group",
        "The processes did not all find each other at start-up.",
        "Check that every node was started, with its own node rank or one --rdzv_id, and can reach the head's "
        "address and port. With c10d, the head must know that address as its own: give its host name.",
        fix_here="Check that every node was started and can reach the head. If one was only slow, raise "
        "hardware.start_timeout.",
    ),
    Cause(
        "wrong-interface",
        r"no socket interface found|Unable to find address for",
        "No network interface here has the name that NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME gives.",
        "Take the name from `ip -br addr` on each node.",
        fix_here="Set hardware.network_interface to one that every node has.",
    ),
    Cause(
        "peer-to-peer",
        r"doesn't support faster communication broadband|peer access is not supported",
        "These cards cannot reach each other's memory.",
        "Export NCCL_P2P_DISABLE=1, and for RTX 40 cards NCCL_IB_DISABLE=1.",
        fix_here="Resume with hardware.env.NCCL_P2P_DISABLE=1.",
    ),
    Cause(
        "nvls",
        r"Failed to bind NVLink SHARP",
        "NCCL cannot set up NVLink SHARP.",
        "Export NCCL_NVLS_ENABLE=0, and have the fabric manager restarted or the node rebooted.",
        fix_here="Resume with hardware.env.NCCL_NVLS_ENABLE=0, and have the fabric manager restarted.",
    ),
    Cause(
        "locked-memory",
        r"ibv_(reg_mr\w*|create_(cq|qp)) failed",
        "InfiniBand cannot pin its memory.",
        "Set `ulimit -l unlimited`; in Docker, --ulimit memlock=-1. If that is so already, load nvidia-peermem.",
    ),
    Cause(
        "infiniband-unused",
        r"ibv_open_device failed|NET/IB : Unable to open device",
        "NCCL cannot open the InfiniBand device, and falls back to far slower sockets.",
        "Give the container /dev/infiniband, and install rdma-core.",
        in_warning=True,
    ),
    Cause(
        "collective-mismatch",
        r"mismatch between collectives|timeouts in different collectives|op\.preamble\.length"
        r"|disagreement on list (length|contents) between rank0 and rank",
        "Ranks are in different collectives: one skipped a batch, a save or a module that the others ran.",
        "Give every rank equally many batches, call saves and evaluation on all ranks, and make every batch use the "
        "same modules. For experts under ZeRO-3, use set_z3_leaf_modules.",
    ),
    Cause(
        "collective-on-cpu",
        r"No backend type associated with device type cpu|Tensors must be CUDA and dense",
        "A tensor on the CPU is given to an NCCL collective.",
        "Move it to this rank's GPU first, or start the group with backend='cpu:gloo,cuda:nccl'.",
    ),
    Cause(
        "infiniband",
        r"NET/IB ?: Got completion .*(error|status)[ =]\d+|ibv_modify_qp failed",
        "An InfiniBand or RoCE transfer failed: a link is down, the peer died, or the wrong adapter or GID is used.",
        "Check ibstat and the peer's log, and set NCCL_IB_HCA and NCCL_IB_GID_INDEX.",
        role=Role.CONSEQUENCE,
    ),
    Cause(
        "nodes-cannot-connect",
        r"socket\w*Connect\w*: [Cc]onnect.* (failed|returned)|Error.*No route to host",
        "A rank cannot connect to another at the address that it chose, as on a Docker bridge or behind a firewall.",
        "Set NCCL_SOCKET_IFNAME to the interface that the nodes share, and open the ports between them.",
        fix_here="Set hardware.network_interface to one that the nodes share, and open the ports between them.",
        role=Role.CONSEQUENCE,
    ),
    Cause(
        "collective-timeout",
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (recv|send)|watchdog got stuck for"
        r"|Some NCCL operations have failed or timed out",
        "A collective timed out, because some rank never joined it.",
        "Read the other ranks' logs. If one was only slow, raise the timeout (ddp_timeout). Otherwise make every rank "
        "take the same steps. If it is the first collective, try NCCL_P2P_DISABLE=1.",
        fix_here="Read the other ranks' logs. If one was only slow, resume with a longer hardware.hang_timeout.",
        role=Role.CONSEQUENCE,
    ),
    Cause(
        "peer-gone",
        r"Connection (closed|reset) by peer|remote process exited|ncclRemoteError|Broken pipe|Read error \["
        r"|Failed to recv, got 0 bytes|NCCL communicator was aborted|RendezvousClosedError"
        r"|has failed to (send a keep-alive heartbeat to|shutdown) the rendezvous",
        "The process at the other end went away: another rank, or else a worker or server that this one talks to.",
        "Read that process's log. If it has no error, ask dmesg or sacct whether it was killed for host RAM.",
        role=Role.CONSEQUENCE,
    ),
    Cause(
        "nccl-error",
        r"nccl(System|UnhandledCuda|Internal)Error|ncclInvalidUsage|unhandled (system|cuda) error",
        "NCCL failed, and says why only when asked.",
        "Run with NCCL_DEBUG=WARN, and give that log.",
        fix_here="Resume with hardware.env.NCCL_DEBUG=WARN, and read that rank's log.",
        role=Role.CONSEQUENCE,
    ),
)
