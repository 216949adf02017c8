"""`launch doctor` on what ended a run, and on runs that end with no error."""

import gzip
from pathlib import Path

import pytest

from support.doctor import doctor, examined, faults, raised

SITE = "/env/lib/python3.11/site-packages"


def steps(count, **values):
    return f"{values}\n" * count


FULL_CARD = raised("torch.OutOfMemoryError: CUDA out of memory.", (f"{SITE}/torch/a.py", "f", "g()"))
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("from torch import OutOfMemoryError\necho 'CUDA out of memory? Lower the batch'\nstep 3", "W:ends-in-silence"),
        ("UserWarning: CUDA initialization: Error 804: no luck\n" + FULL_CARD, "E:device-memory"),
        (
            "UserWarning: The NVIDIA driver on your system is too old\nRuntimeError: No CUDA GPUs are available",
            "E:driver-too-old",
        ),
        ("OSError: [Errno 28] No space left on device\n" + steps(5, loss=1.5) + FULL_CARD, "E:device-memory"),
        ((FULL_CARD + steps(5, loss=1.5)) * 5 + FULL_CARD, "E:device-memory"),
        (FULL_CARD + "Exception ignored in: <function __del__>\n" + raised("KeyError: 3"), "E:device-memory"),
        (raised("KeyError: 'a'") + CHAINED + FULL_CARD, "E:device-memory"),
        (
            "slurmstepd: error: execve(): torchrun: No such file or directory\n"
            "srun: error: n1: task 0: Exited with exit code 2",
            "E:command-not-found",
        ),
        (
            "Installed CUDA version 12.2 does not match the version torch was compiled with 12.8 but since the APIs "
            "are compatible, accepting this combination\n" + FULL_CARD,
            "E:device-memory",
        ),
        ("--- Logging error ---\n" + raised("TypeError: not all arguments") + FULL_CARD, "E:device-memory"),
        ("slurmstepd: error: cgroup is busy\n" + steps(1, train_runtime=9), ""),
        (FULL_CARD + raised("ModuleNotFoundError: No module named 'peft'"), "E:device-memory W:package-missing"),
        ("#!/bin/bash\ntorchrun --nproc_per_node 2 train.py\n\n" + FULL_CARD, "E:device-memory"),
    ],
    ids=[
        *(
            "source-is-no-error",
            "a-warning-is-not-blamed",
            "a-warning-says-why",
            "survived",
            "survived-until-the-last",
            "destructor",
            "chained",
        ),
        *(
            "slurm-cannot-start-it",
            "a-mismatch-that-is-accepted",
            "logging",
            "slurm-tidies-up",
            "two-attempts",
            "script-and-then-log",
        ),
    ],
)
def test_only_what_ended_the_run_is_blamed(log, expected):
    assert faults(examined(a_log=log)) == set(expected.split())


NOTICES = [
    "FileSystem does not appear to support flock. Falling back to SoftFileLock for /c/a.lock",
    "Could not cache non-existence of file. Will ignore error and continue. Error: Read-only file system",
    "05/01 10:00 - WARNING - peft - Found torchao 0.9, but only versions above 0.16 are supported",
    "Sample 12 of the training set: {'text': 'I get ModuleNotFoundError: No module named numpy'}",
    "n1:7:7 [0] NCCL INFO socketPollConnect: connect returned Connection refused, retrying (1/34)",
    "collect2: error: ld returned 1 exit status",
    "oom_kill_disable 0",
    "'NoneType' object has no attribute 'cadam32bit_grad_fp32'",
    "n1:7:7 [0] NCCL WARN NET/OFI Failed to initialize sendrecv protocol",
    "data fetch error",
    "The config attributes {'a': 2} were passed to Video3DModel, but are not expected and will be ignored.",
    "[n1:7] unable to open mca_gds: libmca.so.1: undefined symbol: pmix_unpack (ignored)",
    "[W socket.cpp:697] [c10d] The client socket has failed to connect to [pc]:29500 (system error: 10049 - x).",
    "Mean Absolute Error: 0.31",
    "Exception ignored in: <function __del__>\n" + raised("OSError: [Errno 116] Stale file handle"),
]


@pytest.mark.parametrize("notice", NOTICES, ids=range(len(NOTICES)))
def test_what_healthy_runs_print_is_no_error_and_hides_none(notice):
    assert not [fault for fault in faults(examined(a_log=f"{notice}\n{steps(2, loss=1.5)}")) if fault.startswith("E:")]
    assert faults(examined(a_log=f"{notice}\n{FULL_CARD}")) == {"E:device-memory"}


def bar(done, total):
    return f"{100 * done // total}%|##| {done}/{total}\n"


END, EXIT = steps(1, train_runtime=9), "srun: error: n1: task 0: Exited with exit code 1\n"
STALE = "OSError: [Errno 116] Stale file handle\n"
ENDINGS = {
    "whole": (steps(3, loss=1.5) + bar(9, 9) + END + bar(5, 5), ""),
    "only-an-early-step-is-done": ("Done.\n" + steps(3, loss=1.5) + bar(1, 9), "W:ends-in-silence"),
    "the-next-run-of-a-sweep": (END + steps(3, loss=1.5), "W:ends-in-silence"),
    "only-evaluation-is-done": (steps(3, loss=1.5) + bar(1, 9) + bar(5, 5), "W:ends-in-silence"),
    "the-script-says-done": (FULL_CARD + EXIT + "Training finished\n", "E:device-memory"),
    "the-last-save-crashes": (END + "Bus error (core dumped)\n", "E:shared-memory"),
    "steps-flushed-at-the-exit": (FULL_CARD + steps(20, loss=1.5) + EXIT, "E:device-memory"),
    "steps-long-after": (STALE + "text\n" * 20_000 + steps(5, loss=1.5), "W:stale-file-handle W:ends-in-silence"),
    "nan-after-a-remark": (STALE + "text\n" * 4000 + steps(3, loss="nan") + END, "W:stale-file-handle E:not-finite"),
    "negative-losses": (steps(3, loss=0.0) + steps(3, loss=-0.4) + END, ""),
    "the-scale-recovers": ("OVERFLOW! Skipping step. Loss scale: 4, reducing to 2\n" + steps(20, loss=1.5) + END, ""),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_run_has_ended_well_only_if_nothing_follows_its_end(name):
    log, expected = ENDINGS[name]
    assert faults(examined(a_log=log)) == set(expected.split())


def test_one_damaged_log_costs_no_other():
    Path("a.log").write_text(FULL_CARD)
    Path("b.log.gz").write_bytes(gzip.compress(b"step 1\n" * 1000)[:-9])
    found = {each["file"]: each["id"] for each in doctor("a.log", "b.log.gz")}
    assert found == {"a.log": "device-memory", "b.log.gz": "unreadable"}


@pytest.mark.parametrize(
    "text",
    [
        "Using /root/.cache/torch_extensions as PyTorch extensions root...",
        "n1:7:7 [0] NCCL INFO comm 0x1 rank 0 nranks 2 - Init COMPLETE",
        "On two GPUs it hangs.",
    ],
)
def test_the_reason_for_a_hang_is_not_guessed(text):
    assert faults(examined(a_log=text)) == {"W:ends-in-silence"}


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (steps(3, loss=0.0, grad_norm=1.0), "W:loss-is-zero"),
        (steps(1, loss=1.5, learning_rate=1e-4) + steps(1, loss=0.0, learning_rate=0.0), ""),  # a schedule's end
        (steps(3, loss=0.0, grad_norm=1.0, reward=0.5), ""),
        (steps(2, loss=1.5) + steps(1, loss=float("nan")), "W:not-finite"),
        (steps(1, loss=0.0, grad_norm=float("nan")), "W:not-finite"),
        (steps(4, loss=1.5, grad_norm=float("nan")), ""),  # fp16, while it finds its loss scale
        (steps(20, loss=1.5, grad_norm=float("nan")), "W:not-finite"),
        (steps(3, loss=1.5, grad_norm=0.0), "W:no-gradient"),
        (steps(3, loss=1.5, grad_norm=1.0) + steps(1, eval_loss=float("nan")), "W:not-finite"),
    ],
)
def test_a_run_that_ends_well_may_have_learnt_nothing(log, expected):
    assert faults(examined(a_log=log + steps(1, train_runtime=9))) == set(expected.split())
