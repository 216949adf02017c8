"""How a process ended, where it left no error of its own."""

from signal import Signals

from launcher.failures.cause import Cause, Role
from launcher.failures.host import HOST_MEMORY, MORE_SHARED_MEMORY

_EXIT_CODE = r"(exit ?code\s*:?|[Rr]eturn ?code ?=?|exit status) "


def _killed_by(*names: str) -> str:
    """By the exit code that torchrun, DeepSpeed or a shell gives, or by the name in torchrun's or Python's error."""
    codes = [str(code) for name in names for code in (-Signals[name].value, 128 + Signals[name].value)]
    return rf"{_EXIT_CODE}({'|'.join(codes)})\b|(Signal \d+ \(|Signals\.|with signal )({'|'.join(names)})\b"


CAUSES = (
    Cause(
        "host-memory",
        _killed_by("SIGKILL") + r"|^Killed$|\d+:? Killed( |$)",
        "A rank was killed by SIGKILL with no error of its own. That is nearly always host RAM running out, not "
        "GPU memory.",
        HOST_MEMORY.fix,
        role=Role.SIGNAL,
    ),
    Cause(
        "shared-memory",
        _EXIT_CODE + r"(-7|135)\b",
        "A rank was killed by SIGBUS. That is nearly always a /dev/shm that is too small, such as Docker's 64 MB.",
        MORE_SHARED_MEMORY,
        role=Role.SIGNAL,
    ),
    Cause(
        "native-crash",
        _killed_by("SIGSEGV", "SIGILL", "SIGFPE") + r"|Segmentation fault|Illegal instruction",
        "A rank crashed in native code, with no Python error. The log does not say in which library.",
        "Run with PYTHONFAULTHANDLER=1 to see where.",
        role=Role.SIGNAL,
    ),
    Cause(
        "command-not-found",
        _EXIT_CODE + r"127\b",
        "The shell did not find a command that the job runs, which is what status 127 means.",
        "Activate the environment inside the job, and check that the launcher is installed in it.",
        role=Role.SIGNAL,
    ),
    Cause(
        "terminal-closed",
        r"closing signal SIGHUP|got signal: 1\b|Received (1|Signals\.SIGHUP) death signal",
        "The terminal or ssh connection closed and sent SIGHUP, which torchrun passes on even under nohup.",
        "Start it in tmux or screen, or with setsid.",
        role=Role.SIGNAL,
    ),
    Cause(
        "cancelled",
        r"\*\*\* (JOB|STEP) .* CANCELLED AT|got signal: 15\b|Received (15|Signals\.SIGTERM) death signal",
        "The job was ended from outside: by scancel, a container's stop, or a failure on another node.",
        "Ask `sacct -j JOB` who ended it, and read the other nodes' logs.",
        role=Role.EXIT,
    ),
    Cause(
        "aborted",
        _killed_by("SIGABRT") + r"|Aborted \(core dumped\)",
        "A process aborted, and its own error is not in this log.",
        "Look in that rank's log for a collective's timeout or a CUDA error.",
        role=Role.EXIT,
    ),
    Cause(
        "exited-with-error",
        _EXIT_CODE + r"-?[1-9]",
        "A process failed, and its own error is not in this log.",
        "Look further up, or in that rank's log. torchrun --tee 3 keeps each rank's output.",
        role=Role.EXIT,
    ),
)
