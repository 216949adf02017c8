"""`launch doctor` on logs."""

import tracemalloc
from itertools import product
from pathlib import Path

import pytest

from support.doctor import doctor, examined, faults, raised


def out_of_memory(tried, free, held, cached, frame='File "/w/model.py", line 9, in forward'):
    return (
        f"[rank1]: Traceback (most recent call last):\n[rank1]:   {frame}\n[rank1]: torch.OutOfMemoryError: "
        "CUDA out of memory. "
        f"Tried to allocate {tried} GiB. GPU 1 has a total capacity of 40.00 GiB of which {free} GiB is free. "
        "Of the allocated "
        f"memory {held} GiB is allocated by PyTorch, and {cached} GiB is reserved by PyTorch but unallocated."
    )


ECHO = "[rank0]: RuntimeError: Connection closed by peer [127.0.0.1]:1\n"

CUT_TRACEBACK = 'Traceback (most recent call last):\n  File "/w/t.py", line 3, in f\n    loss.backward()'
NO_INPUT_GRADIENT = "UserWarning: None of the inputs have requires_grad=True.\n"
NO_INFINIBAND = "NCCL WARN Call to ibv_open_device failed\n"

LOGS = [
    (
        out_of_memory(0.5, 0.1, 39, 0.2, 'File "/e/site-packages/torch/optim/adam.py", line 1, in _init_group'),
        "state-too-large",
    ),
    (out_of_memory(1.5, 1.0, 29, 9), "fragmentation"),
    (out_of_memory(0.5, 0.1, 9, 0.2), "card-is-shared"),
    (out_of_memory(0.5, 0.1, 39, 0.2), "device-memory"),
    ("failed (exitcode: -9) local_rank: 1 (pid: 7) of binary: python", "host-memory"),
    ("RuntimeError: Detected mismatch between collectives on ranks.", "collective-mismatch"),
    (
        "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined.",
        "rendezvous",
    ),
    ("DistNetworkError: The server socket has failed to listen. name: EADDRINUSE", "port-in-use"),
    ("RuntimeError: Expected all tensors to be on the same device, but found cuda:0 and cuda:1!", "device-mismatch"),
    ("RuntimeError: Expected to mark a variable ready only once.", "ready-only-once"),
    ("ValueError: Attempting to unscale FP16 gradients.", "fp16-weights"),
    ("Exception: Current loss scale already at minimum - cannot decrease scale anymore.", "fp16-overflow"),
    ("RuntimeError: DataLoader worker (pid 5) is killed by signal: Bus error.", "shared-memory"),
    ("/usr/bin/ld: cannot find -lcublas", "no-build-tools"),
    ("srun: error: Munge decode failed: Expired credential", "slurm-authentication"),
    ("RuntimeError: The size of tensor a (0) must match the size of tensor b (8)", "weights-still-sharded"),
    (
        '[rank1]: Traceback (most recent call last):\n[rank1]:   File "/w/t.py", line 3, in f\n[rank1]: '
        "RuntimeError: something new",
        "unknown-cause",
    ),
]


@pytest.mark.parametrize(("text", "cause"), LOGS, ids=[cause for _, cause in LOGS])
def test_logs_give_the_first_real_cause_and_not_its_echoes(text, cause):
    (finding,) = examined(
        a_log="step 1 loss 2.0 memory ok\n" + ECHO + text + "\n" + ECHO + "SignalException: Process 1 got signal: 15\n"
    )
    assert (finding["id"], finding["severity"], finding["line"]) == (cause, "error", 3 + text.count("\n"))


def test_ranks_that_time_out_in_different_collectives():
    timeout = (
        "[rank{0}]:[E] [Rank {0}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={1}, OpType={2}, "
        "NumelIn=1) ran for 600 ms\n"
    )
    (finding,) = examined(a_log=timeout.format(0, 41, "BROADCAST") + timeout.format(1, 41, "ALLREDUCE"))
    assert finding["id"] == "collective-mismatch"
    assert "rank 0 in BROADCAST" in finding["message"]
    assert (
        examined(a_log=timeout.format(0, 41, "ALLREDUCE") + timeout.format(1, 41, "ALLREDUCE"))[0]["id"]
        == "collective-timeout"
    )


def test_one_log_a_rank_and_a_clean_log():
    assert faults(examined(r0_log=ECHO, r1_log=LOGS[1][0])) == {"E:fragmentation"}
    assert [each["id"] for each in examined(a_log="UserWarning: Address already in use\n{'train_runtime': 9}\n")] == [
        "no-error-found"
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{'loss': 1.2}\n 41%|##  | 41/100", "W:ends-in-silence"),
        ("", "W:ends-in-silence"),
        ("/usr/bin/ld: cannot find -laio: No such file or directory\nstep 3", "W:ends-in-silence"),
        (CUT_TRACEBACK, "E:unknown-cause"),
        ("srun: error: something new", "E:unknown-cause"),
        ("FATAL:   something new", "E:unknown-cause"),
        (NO_INFINIBAND + CUT_TRACEBACK, "E:unknown-cause W:infiniband-unused"),
        (NO_INPUT_GRADIENT + "step 3", "W:ends-in-silence"),
        ("{'loss': nan}\n" * 3 + "{'train_runtime': 9}", "E:not-finite"),
        ("failed (exitcode: 1) local_rank: 0 (pid: 7) of binary: python", "E:exited-with-error"),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T00:00:00 ***", "E:cancelled"),
        ("OSError: [Errno 116] Stale file handle\n{'loss': 1.2}\n{'train_runtime': 9}", "W:stale-file-handle"),
    ],
)
def test_a_log_is_judged_by_how_it_ends(text, expected):
    assert faults(examined(a_log=text)) == set(expected.split())


def test_the_report_quotes_the_error_and_names_no_library_as_the_users_code():
    frames = ['File "C:\\w\\t.py", line 3, in f', 'File "C:\\v\\lib\\site-packages\\p.py", line 9, in g']
    error = "so " * 200 + "ValueError: Attempting to unscale FP16 gradients."
    (finding,) = examined(a_log="\n".join(["Traceback (most recent call last):", *frames, error]))
    assert "C:\\w\\t.py, line 3" in finding["message"]
    assert "unscale FP16" in finding["message"]
    assert "SIGTERM" not in finding["message"]


def test_a_log_copied_from_a_web_page_reads_the_same():
    copied = LOGS[0][0].replace(" ", "\N{NO-BREAK SPACE}")
    assert examined(a_log=copied) == examined(a_log=LOGS[0][0])


def test_a_warning_that_fills_the_log_hides_no_error():
    warnings = "".join(f"[rank{rank}]: {NO_INFINIBAND}" for rank in range(8)) * 8000
    (finding,) = examined(a_log=f"{warnings}{LOGS[4][0]}\n{warnings}")
    assert (finding["id"], finding["line"]) == ("host-memory", 64_001)


def test_a_log_of_countless_errors_is_read_at_its_ends_and_says_so(monkeypatch):
    monkeypatch.setattr("launcher.doctor.log_lines.MOST_READ", 10)
    samples = "".join(f"the model wrote ValueError: {''.join(word)}\n" for word in product("abcdefghij", repeat=5))
    findings = examined(a_log=samples * 2 + LOGS[4][0])
    assert [(each["id"], each["line"]) for each in findings] == [("host-memory", 200_001), ("not-worked-out", 11)]


def test_long_logs_are_streamed():
    with Path("long.log").open("w") as file:
        for _ in range(60):
            file.write("step 12 loss 1.5 tokens/s 1000 and nothing wrong with it at all\n" * 2**14)
        file.write("x" * 2**24 + "\n" + LOGS[4][0])
    tracemalloc.start()
    (finding,) = doctor("long.log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (finding["id"], finding["line"]) == ("host-memory", 60 * 2**14 + 2)
    assert peak < 2**26 < Path("long.log").stat().st_size


SITE = "/env/lib/python3.11/site-packages"


@pytest.mark.parametrize(
    ("error", "file"),
    [
        ("RuntimeError: something new", f"{SITE}/torch/a.py"),
        ("TypeError: Trainer.__init__() got an unexpected keyword argument 'tokenizer'", f"{SITE}/trl/a.py"),
        ("KeyError: 'text'", f"{SITE}/datasets/arrow_dataset.py"),
        ("ValueError: packing is not compatible with it. Please load the teacher first.", f"{SITE}/robot/a.py"),
        ("AttributeError: 'NoneType' object has no attribute 'to'", "/cache/transformers_modules/big/model.py"),
    ],
)
def test_an_unknown_error_is_quoted_with_no_guess(error, file):
    (finding,) = examined(a_log=ECHO + raised(error, (file, "f", "g()")) + raised("OSError: a later one"))
    assert (finding["id"], finding["severity"], finding["line"]) == ("unknown-cause", "error", 7)
    assert finding["message"] == (
        "No known cause was found; this is the first error. "
        f"The last line of the user's code is /w/train.py, line 7, `main()`. The log says: {error}"
    )


def test_an_unknown_error_of_a_library_names_the_place_to_read():
    log = raised("RuntimeError: It broke. Please report a bug.", ("/e/site-packages/robot/a.py", "f", "g()"))
    (finding,) = examined(a_log=log)
    assert finding["fix"].startswith("Read /e/site-packages/robot/a.py, line 7")


def test_the_line_that_raises_an_error_is_not_taken_for_it():
    error = "Attempting to unscale FP16 gradients."
    log = raised(f"ValueError: {error}", (f"{SITE}/torch/a.py", "f", f'raise ValueError("{error}")'))
    assert [(each["id"], each["line"]) for each in examined(a_log=log)] == [("fp16-weights", 6)]


@pytest.mark.parametrize(
    "frame",
    [
        'File "/w/train.py", line 7, in main\n    rows[9]',
        "File /w/train.py:7, in main(rows)\n      6 x = 1\n----> 7 rows[9]\n      8 y = 2",
        "│ /w/train.py:7 in main    │\n│    6 │   x = 1    │\n│ ❱  7 │   rows[9]",
    ],
    ids=["python", "ipython", "rich"],
)
def test_tracebacks_are_read_however_they_are_drawn(frame):
    (finding,) = examined(a_log=f"Traceback (most recent call last):\n{frame}\nIndexError: list index out of range\n")
    assert "/w/train.py, line 7, `rows[9]`" in finding["message"]


def test_a_post_that_begins_with_if_is_not_taken_for_source():
    post = 'if I use "big", it prints "ValueError: Attempting to unscale FP16 gradients."'
    assert faults(examined(a_txt=post)) == {"E:fp16-weights"}
    assert faults(examined(a_txt='if "CUDA out of memory" in text:')) == {"W:ends-in-silence"}


def test_a_traceback_that_was_cut_is_no_hang():
    (finding,) = examined(a_log=raised("", ("/w/loop.py", "step", "go()")) + "Does anyone\nknow why?\nThanks\n")
    assert finding["id"] == "unknown-cause"
    assert "/w/loop.py, line 7" in finding["message"]


def test_the_catalogue_fits_in_one_automaton(capfd):
    """Short of memory, RE2 says so on stderr, and reads many times more slowly."""
    examined(a_log="step 1\nValueError: no\n")
    assert capfd.readouterr().err == ""


def test_a_heading_is_not_the_error():
    (finding,) = examined(a_txt=f"**the error:**\n{raised('RuntimeError: something new')}")
    assert "something new" in finding["message"]
    assert "**" not in str(examined(a_txt="**the error:**\nis in the picture\n"))
