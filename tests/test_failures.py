"""Each kind of failure gives one report, with its real cause."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from launcher.check import reference
from launcher.errors import RunError
from launcher.run.checkpoints import list_checkpoints
from launcher.run.failure import diagnose
from launcher.run.folder import RunFolder
from launcher.run.records import Record, write_record
from launcher.train.group import Group

from support.commands import LAUNCH, call, curve, execute, launch, metrics, read_json, write_only
from support.faulty_task import Faulty
from support.models import on, train_all
from support.sweep import in_sweep

pytestmark = pytest.mark.slow

HOST = socket.gethostname()
TOKEN = "hf_" + "s3cr3t" * 6


def report(faulty, *arguments, **options):
    told = launch(
        *faulty,
        "hardware=2cpu",
        "task.args.rank=1",
        "checkpoint.every=2steps",
        "output_dir=run",
        *arguments,
        expect=1,
        **options,
    ).err
    assert told.count("The run failed") == 1
    assert "SIGTERM" not in told
    assert "Connection" not in told
    assert told.strip() in call("status", "run").out
    return told


@pytest.mark.parametrize(
    ("fault", "strategy", "expected"),
    [
        ("device-memory", "fsdp", ["failed in step 3", "The GPU ran out of memory", "memory.micro_batch_tokens"]),
        pytest.param("killed", "ddp", ["was killed by SIGKILL in step 3", "host RAM ran out"], marks=pytest.mark.cold),
        in_sweep("crash", "ddp", ["was killed by SIGSEGV in step 3", "native code"], marks=[pytest.mark.cold]),
        ("hang", "fsdp", ["did not arrive in step 3", "in break_down", "time.sleep(600)", "hardware.hang_timeout"]),
    ],
)
def test_report_names_the_rank_host_step_and_cause(fault, strategy, expected, faulty):
    timeout = ["hardware.hang_timeout=20s"] * (fault == "hang")
    pinned = ["memory.micro_batch_tokens=2", "memory.activation_checkpointing=false"]  # or it would plan smaller
    told = report(faulty, f"task.args.fault={fault}", f"strategy={strategy}", *timeout, *pinned)
    for text in [f"rank 1 on {HOST}", *expected, "logs/rank-1.log", "Continue from step 2 with: launch resume"]:
        assert text in told


def test_a_tasks_own_error_is_shown_and_no_secret_reaches_the_folder(faulty):
    stale = {
        "RANK": "5",
        "WORLD_SIZE": "9",
        "PET_NPROC_PER_NODE": "9",
        "ACCELERATE_USE_DEEPSPEED": "true",
        "MASTER_PORT": "1",
    }
    told = report(faulty, "task.args.fault=error", env=os.environ | stale | {"HF_TOKEN": TOKEN})
    assert f"rank 1 on {HOST} failed in step 3" in told
    assert "ValueError: the task broke, with [secret]" in told
    assert "faulty_task.py" in told
    assert not [path for path in Path("run").rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("fault", "strategy", "what"),
    [("nan", "zero2", "the loss is nan"), ("nan-gradient", "ddp", "the gradient norm is nan")],
)
def test_non_finite_values_stop_the_run_before_they_reach_the_weights(fault, strategy, what, faulty):
    told = report(faulty, f"task.args.fault={fault}", f"strategy={strategy}", "checkpoint.every=1steps")
    assert f"{what} in step 3" in told
    assert [line["step"] for line in metrics("run")] == [1, 2]
    assert list_checkpoints(RunFolder(Path("run")))[0].step == 2


def test_kernels_oom_kill_is_named_for_certain(faulty):
    call("plan", *faulty, "hardware=2cpu", "--out", "run")
    folder = RunFolder(Path("run"))
    folder.begin_attempt()
    write_record(folder, Record(rank=0, host="a", pid=1, ending="bystander", step=7, phase="training", oom_kills=1))
    write_record(folder, Record(rank=1, host="a", pid=2, phase="training"))
    assert "The kernel killed it because host RAM ran out" in diagnose(folder, None).text(folder)


HANDLED = "ModuleNotFoundError: No module named 'flash_attn'\n\nDuring handling of the above exception:\n"


@pytest.mark.parametrize(
    ("ending", "log", "number", "told"),
    [
        ({}, "OSError: [Errno 116] Stale file handle", 9, "host RAM ran out"),
        ({}, "", 15, "ended from outside"),
        ({}, "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)", 6, "A collective timed out"),
        ({"ending": "error", "error": "CUDA out of memory.", "stack": HANDLED}, "", 0, "The GPU ran out of memory"),
        ({"ending": "error", "error": "BrokenPipeError: Broken pipe"}, "", 0, "Broken pipe\n  Log:"),
    ],
    ids=["killed", "terminated", "aborted", "an-error-was-handled", "no-other-rank"],
)
def test_a_lone_ranks_end_is_not_put_down_to_something_earlier(ending, log, number, told, faulty):
    call("plan", *faulty, "hardware=cpu", "--out", "run")
    folder = RunFolder(Path("run"))
    folder.begin_attempt()
    write_record(folder, Record(rank=0, host="a", pid=1, phase="training", **ending))
    folder.log(0).write_text(log)
    Path("torchrun.log").write_text(f"rank : 0 (local_rank: 0)\nexitcode : -{number} (pid: 1)")
    assert told in diagnose(folder, Path("torchrun.log")).text(folder)


def test_out_of_memory_in_the_trial_step_plans_smaller_and_goes_on(faulty):
    settings = [each for each in reference.SETTINGS if each.startswith("train.")]
    output = launch(faulty[0], *settings, "hardware=cpu", "task.args.most_examples=2", "output_dir=run").out
    assert "The trial step ran out of memory. Starting again with micro-batches of 2" in output
    assert read_json("run/plan.json")["ranks"][0]["micro_batch_tokens"] == 2
    torch.manual_seed(0)
    model, examples = (task := Faulty()).build_model(), task.examples("train")

    def loss(index):
        return task.loss(model, task.collate(reference.step_rows(examples, index))) / len(
            reference.step_rows(examples, index)
        )

    assert curve(Path("run")) == pytest.approx(curve(reference.train(model, loss)), abs=1e-4)


@pytest.mark.parametrize("strategy", ["single", "fsdp"])
def test_out_of_memory_in_step_3_plans_smaller_and_ends_as_the_unbroken_run(strategy, faulty):
    saves = "never" if strategy == "single" else "2steps"  # a lone worker saves by itself
    job = [*faulty, *on(strategy), f"checkpoint.every={saves}"]
    told = launch(*job, "task.args.fault=memory-once", "output_dir=run").text
    assert "The run ran out of memory. Going on from step 2 with micro-batches of" in told
    train_all(Path(), {"unbroken": [*faulty, *on("single")]})
    assert curve(Path("run")) == pytest.approx(curve(Path("unbroken")), abs=1e-5)


def test_pinned_size_that_runs_out_of_memory_fails_before_step_1(faulty):
    told = report(faulty, "hardware.devices_per_node=1", "task.args.most_examples=2", "memory.micro_batch_tokens=4")
    assert "during the trial step" in told
    assert metrics("run") == []


def test_ranks_that_build_different_weights_are_stopped(faulty):
    assert "rank 1 built other weights than rank 0" in report(faulty, "task.args.fault=unseeded")


def test_wrong_process_count_and_edited_deepspeed_file_are_stopped(faulty):
    write_only(*faulty, "hardware=2cpu", "strategy=zero2", "output_dir=run")
    assert (
        "1 processes were started, and the plan is for 2"
        in execute(sys.executable, "-m", "launcher.train", "run", expect=2).err
    )
    config = Path("run/ds_config.json")
    config.write_text(config.read_text().replace('"stage": 2', '"stage": 1'))
    assert "rank 0 runs zero1, not zero2" in execute("bash", "run/torchrun.sh", expect=1).out


def test_disk_that_fills_in_a_save_leaves_the_last_checkpoint_whole(faulty, tmp_path):
    """On a small file system in a mount namespace of its own: room for one checkpoint of 6 MB, but not two."""
    (tmp_path / "small").mkdir()
    unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    if subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", "small"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("cannot mount a small file system here")
    script = 'mount -t tmpfs -o size=9m none small && { "$@"; code=$?; cp -r small/run run; exit $code; }'
    arguments = [
        *faulty,
        "hardware=2cpu",
        "strategy=fsdp",
        "task.args.width=500",
        "checkpoint.every=2steps",
        "output_dir=small/run",
    ]
    assert "the disk of" in execute(*unshare, "bash", "-c", script, "-", LAUNCH, *arguments, expect=2).err
    told = execute(*unshare, "bash", "-c", script, "-", LAUNCH, *arguments, "memory.must_fit=false", expect=1).err
    assert "during saving at step 4" in told
    assert "The disk, or the quota on it, is full" in told
    assert "Continue from step 2" in told
    assert [(each.step, each.damage()) for each in list_checkpoints(RunFolder(Path("run")))] == [(2, None)]


def test_a_wrong_all_reduce_is_caught(monkeypatch):
    group = SimpleNamespace(rank=0, size=2, device=SimpleNamespace(torch="cpu"))
    monkeypatch.setattr("torch.distributed.all_reduce", lambda values: values.add_(2))
    assert Group.test_all_reduce(group) > 0
    monkeypatch.setattr("torch.distributed.all_reduce", lambda values: values[:-1].add_(2))
    with pytest.raises(RunError, match="NCCL_P2P_DISABLE"):
        Group.test_all_reduce(group)
