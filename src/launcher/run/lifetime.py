"""No worker outlives what started it."""

import ctypes
import signal

SUPERVISOR = "LAUNCH_SUPERVISOR"
"""Set by a process that has locked the run folder and begun the attempt, so that the workers do not."""

NODE = "LAUNCH_NODE"
"""Which of the plan's nodes this is, where the job knows."""
WATCHED = "LAUNCH_WATCHED"
"""Set by a process that notices a frozen worker."""
STANDBY, PATH_BYTES = "standby:", 4096
"""In place of a run folder: each worker reads that from its standard input, in so many bytes, once it has imported."""
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def stop_signals() -> list[signal.Signals]:
    """Those that ask for a checkpoint and a stop. Under nohup, a hang-up is not one of them."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM] if under_nohup else [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
