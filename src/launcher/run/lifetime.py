"""No worker outlives what started it."""

import ctypes
import signal

SUPERVISOR = "LAUNCH_SUPERVISOR"
"""Set by a process that has locked the run folder and begun the attempt, so that the workers do not."""

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
