"""Slurm, the shell, and the launchers of torch, accelerate and DeepSpeed."""

from launcher.failures.cause import Cause

CAUSES = (
    Cause(
        "time-limit",
        r"DUE TO TIME LIMIT",
        "The scheduler ended the job at its time limit.",
        "Ask for more with --time, or save checkpoints and resume.",
    ),
    Cause(
        "preempted",
        r"DUE TO (PREEMPTION|JOB REQUEUE)",
        "The scheduler took the nodes for another job.",
        "Save checkpoints often and submit with --requeue, or use a partition that is not preempted.",
    ),
    Cause(
        "node-failure",
        r"DUE TO NODE FAILURE|srun: error: Node failure on",
        "A node of the job stopped answering the scheduler.",
        "Resume from a checkpoint, and leave that node out with --exclude.",
    ),
    Cause(
        "slurm-authentication",
        r"Munge (en|de)code failed",
        "Slurm cannot authenticate: munged is not running here, or the nodes' keys or clocks differ.",
        "Start munged, or ask the cluster's administrator. Without a cluster, use torchrun in place of srun.",
    ),
    Cause(
        "job-rejected",
        r"Batch job submission failed|Unable to (allocate resources|create step for job)",
        "Slurm cannot give what the job or its step asks for.",
        "Compare the partition, account, GPUs, CPUs and memory with `sinfo -o '%P %G %c %m %l'`.",
    ),
    Cause(
        "stale-environment",
        r"SLURM_MEM_PER_NODE are mutually exclusive|CPU binding outside of job step allocation",
        "The job was submitted from inside another one, and inherits its Slurm variables.",
        "Submit from a login shell, or unset SLURM_MEM_PER_* and SLURM_CPU_BIND*.",
    ),
    Cause(
        "command-not-found",
        r"\b(torchrun|accelerate|deepspeed|python3?|srun): (command )?not found|execve\(\): \S+: No such file",
        "That command is not installed, or is not on the PATH of the job on every node.",
        "Install its package, and activate that environment inside the job.",
    ),
    Cause(
        "broken-continuation",
        r"line \d+: --[\w-]+(=\S*)?: command not found",
        "The line before this option has lost its closing backslash, or has a space or a comment after it.",
        "End every line of the command but the last with a backslash.",
    ),
    Cause(
        "script-not-found",
        r"can't open file '.*': \[Errno 2\]",
        "The training script is not at that path on this node.",
        "Give its full path, on a file system that every node has.",
    ),
    Cause(
        "local-rank-argument",
        r"(unrecognized arguments|not used by the HfArgumentParser):.*--local[-_]rank",
        "The launcher passes the local rank as an argument, in a spelling that the script does not take.",
        "Use torchrun, and read LOCAL_RANK from the environment; or give deepspeed --no_local_rank.",
    ),
    Cause(
        "bad-arguments",
        r"error: unrecognized arguments|are not used by the HfArgumentParser",
        "The command line or config has a setting that this program does not know.",
        "Compare it with --help, and remove or rename it.",
    ),
    Cause(
        "no-launcher",
        r"environment variable \w+ expected, but not set|KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'"
        r"|Default process group has not been initialized",
        "Distributed code runs in a process that no launcher started, or before the process group exists.",
        "Start it with torchrun or accelerate launch, and initialise the group first.",
    ),
    Cause(
        "two-backends",
        r"You can only use one of `--cpu`, `--multi_gpu`|need to use at least 2 processes to use `--multi_gpu`",
        "accelerate's flags contradict each other.",
        "Give one of --multi_gpu, --use_deepspeed and --use_fsdp, and --multi_gpu only with two or more processes.",
    ),
    Cause(
        "ssh-launcher",
        r"launcher 'pdsh' not installed|ssh exited with exit code 255|Using hostfile at .* was not reachable",
        "DeepSpeed's launcher needs pdsh, and ssh without a password to every node in its hostfile.",
        "Set those up and check that the names resolve, or start one launcher on each node with torchrun or --no_ssh.",
    ),
)
