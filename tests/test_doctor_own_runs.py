"""A run of ours shares the doctor's catalogue, and gets only the advice that was written for it."""

import re
from pathlib import Path

import pytest

from launcher.failures.catalogue import classify
from launcher.run.failure import diagnose
from launcher.run.folder import RunFolder
from launcher.run.records import Record, write_record
from launcher.spec.keys import all_keys, keys_under

from support.commands import call
from support.doctor import FAILURE_LOGS, raised

OTHER_TRAINERS = re.compile(
    r"Trainer|DataCollator|TrainingArguments|device_map|ddp_timeout|from_pretrained|accelerate|use_reentrant"
    r"|--master_port|zero\.Init|num_workers"
)
STACK = raised("", ("/w/task.py", "collate", "return torch.stack(examples)"))
KNOWN = [(log.strip(), cause) for logs in FAILURE_LOGS.values() for log in logs if (cause := classify(log))]


@pytest.fixture
def folder(faulty):
    call("plan", *faulty, "hardware=2cpu", "--out", "run")
    folder = RunFolder(Path("run"))
    folder.begin_attempt()
    return folder


def after_an_error(folder, log):
    write_record(folder, Record(rank=0, host="a", pid=1, ending="error", error=log, stack=STACK))
    write_record(folder, Record(rank=1, host="a", pid=2, ending="bystander"))
    return diagnose(folder, None)


def after_an_abort(folder, log):
    write_record(folder, Record(rank=0, host="a", pid=1))
    folder.log(0).write_text(f"{log}\nFatal Python error: Aborted\n{STACK}")
    Path("torchrun.log").write_text("rank : 0 (local_rank: 0)\nexitcode : -6 (pid: 1)")
    return diagnose(folder, Path("torchrun.log"))


def with_no_workers(folder, log):
    Path("torchrun.log").write_text(log)
    return diagnose(folder, Path("torchrun.log"))


@pytest.mark.parametrize("report", [after_an_error, after_an_abort, with_no_workers])
def test_a_report_has_our_own_advice_or_else_the_error(report, folder):
    for log, cause in KNOWN:
        told = report(folder, log).text(folder)
        assert cause.fix not in told or cause.fix == cause.fix_here, log
        if report is after_an_abort and cause.is_consequence and cause.id != "collective-timeout":
            assert "native code" in told, log  # an echo is not why it aborted
        elif cause.fix_here:
            assert cause.meaning in told and cause.fix_here in told, log
        else:
            assert cause.meaning not in told, log
            assert log.splitlines()[-1].strip() in told, log
            assert report is with_no_workers or "task.py" in told, log


def test_a_tasks_ragged_batch_is_shown_with_its_stack_and_no_collator(folder):
    error = "RuntimeError: stack expects each tensor to be equal size, but got [3] at entry 0 and [1] at entry 1"
    told = after_an_error(folder, error).text(folder)
    assert error in told
    assert "torch.stack(examples)" in told
    assert "Collator" not in told


def test_our_own_advice_names_our_keys_and_no_other_trainers():
    for cause in (cause for _, cause in KNOWN if cause.fix_here):
        assert not OTHER_TRAINERS.search(cause.meaning + cause.fix_here), cause.id
        for key in re.findall(r"\b(?:hardware|memory|checkpoint)\.[a-z_]+|\b[a-z]+(?==\w)", cause.fix_here):
            assert key in all_keys() or keys_under(key) or key in ("size", "ipc"), cause.id  # the last are Docker's


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("Killed\nand more", None),
        ("RuntimeError: Error building extension 'cpu_adam'\nnvcc: not found", "no-toolkit"),
    ],
)
def test_our_own_reports_read_each_line_of_an_output(output, cause):
    assert getattr(classify(output), "id", None) == cause
