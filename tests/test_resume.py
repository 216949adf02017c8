"""Stopping and going on, on the same layout and on others."""

import json
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.run.folder import RunFolder

from support.commands import (
    TIMEOUT,
    call,
    curve,
    execute,
    launch,
    metrics,
    read_json,
    refused,
    start,
    wait_until,
    write_only,
)
from support.sweep import in_sweep, sampled

pytestmark = pytest.mark.slow


def on(strategy, ranks=2):
    return [
        f"strategy={strategy}",
        "hardware.device_type=cpu",
        f"hardware.devices_per_node={1 if strategy == 'single' else ranks}",
    ]


def cut_after_step_3(run, copy):
    """A moved copy, as if killed in step 5: one step beyond the checkpoint is logged, and half of the next line."""
    shutil.copytree(run, copy)
    shutil.rmtree(copy / "model")
    (copy / "checkpoints/step-6").rename(copy / "checkpoints/.step-6.partial")
    (copy / "status.json").write_text(json.dumps(read_json(copy / "status.json") | {"state": "running"}))
    (copy / "metrics.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in metrics(run)[:4]) + '{"step": 5, "lo'
    )
    return copy


def weights(run):
    return load_file(next((run / "model").glob("*.safetensors")))


def assert_same(resumed, unbroken, tolerance):
    assert [line["step"] for line in metrics(resumed)] == [line["step"] for line in metrics(unbroken)]
    assert curve(resumed, "loss", "grad_norm", "lr") == pytest.approx(
        curve(unbroken, "loss", "grad_norm", "lr"), abs=tolerance
    )
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=tolerance, rtol=0)
    assert not list((resumed / "checkpoints").glob(".*"))


@pytest.mark.parametrize(
    ("before", "after"),
    [("fsdp", on("single")), in_sweep("single", on("zero3")), in_sweep("zero2", on("fsdp", 3))],
    ids=str,
)
def test_resume_on_another_layout_through_the_real_command(before, after, real_run, tmp_path):
    moved = cut_after_step_3(real_run(before), tmp_path / "moved here")
    output = launch("resume", moved, *after).out
    assert "Going on from step 3 of 6" in output
    assert [line.split()[1] for line in output.splitlines() if line.startswith("step ")] == ["4/6", "5/6", "6/6"]
    assert {entry["strategy"] for entry in read_json(moved / "placement.json")} == {after[0].partition("=")[2]}
    assert_same(moved, real_run(before), 1e-4)


FULL, BF16, EIGHT = ["method=full"], ["method=full", "precision=bf16"], ["method=full", "train.optimizer=adamw_8bit"]
# The run, the layout that it goes on with if that differs, and the tolerance.
CASES = {
    **{f"{each}": ([*FULL, *on(each)], [], 0) for each in ("single", "ddp", "fsdp", "zero1", "zero3")},
    **{f"bf16-{each}": ([*BF16, *on(each)], [], 0) for each in ("single", "fsdp", "zero2", "zero3")},
    **{f"fp16-{each}": ([*FULL, "precision=fp16", *on(each)], [], 0) for each in ("ddp", "zero2")},
    **{f"8bit-{each}": ([*EIGHT, *on(each)], [], 0) for each in ("ddp", "fsdp", "zero2")},
    "pure-fsdp": ([*FULL, "precision=bf16_pure", *on("fsdp")], [], 0),
    "offload-zero2": ([*BF16, "offload=optimizer", *on("zero2")], [], 0),
    "offload-zero3": ([*BF16, "offload=all", *on("zero3")], [], 0),
    "offload-fsdp": ([*FULL, "offload=all", *on("fsdp")], [], 0),
    "dropout": (["lora.dropout=0.3", "train.shuffle=true", *on("ddp")], [], 0),
    "qlora-ddp-to-single": (["method=qlora", *on("ddp")], on("single"), 1e-4),
    "qlora-zero3-to-fsdp": (["method=qlora", *on("zero3")], on("fsdp"), 1e-4),
    "zero3-to-zero1": ([*FULL, *on("zero3")], on("zero1"), 1e-4),
    "bf16-fsdp-to-zero3": ([*BF16, *on("fsdp")], on("zero3"), 0.03),
}
SAMPLE = ["single", "bf16-zero3", "fp16-ddp", "8bit-fsdp", "dropout", "qlora-zero3-to-fsdp"]
SAMPLE += ["8bit-ddp", "qlora-ddp-to-single"]  # other tests read their checkpoints
CASES = {name: CASES[name] for name in sampled(CASES, SAMPLE)}


@pytest.fixture(scope="module")
def pairs(once, world):
    def make(folder):
        for name, (arguments, _, _) in CASES.items():
            write_only(*world.arguments, *arguments, f"output_dir={folder / name}")
        run_together([folder / name for name in CASES])
        for name, (_, after, _) in CASES.items():
            write_only("resume", cut_after_step_3(folder / name, folder / f"{name}-resumed"), *after)
        run_together([folder / f"{name}-resumed" for name in CASES])

    return once("resumed", make)


@pytest.mark.parametrize("name", CASES)
def test_resumed_equals_unbroken(name, pairs):
    assert "Going on from step 3" in (pairs / f"{name}-resumed/events.jsonl").read_text()
    assert_same(pairs / f"{name}-resumed", pairs / name, CASES[name][2])


def test_checkpoints_hold_no_frozen_weights(pairs):
    saved = FileSystemReader(pairs / "qlora-ddp-to-single/checkpoints/step-6").read_metadata()
    assert all("lora_" in key for key in saved.state_dict_metadata)
    assert {key.partition(".")[0] for key in saved.state_dict_metadata} == {"weights", "exp_avg", "exp_avg_sq"}


def test_8bit_state_that_cannot_move_is_refused_by_name(pairs, tmp_path):
    run = cut_after_step_3(pairs / "8bit-fsdp", tmp_path / "run")
    before = (run / "plan.json").read_text()
    assert "adamw_8bit is 8-bit under fsdp on 2 devices" in refused("resume", run, *on("single"), "--allow-changes")
    assert (run / "plan.json").read_text() == before
    write_only("resume", cut_after_step_3(pairs / "8bit-ddp", tmp_path / "whole"), *on("single"))


def test_changes_to_the_result_need_asking_for(pairs, world, tmp_path):
    run = cut_after_step_3(pairs / "single", tmp_path / "run")
    assert "train.lr from 0.005 to 0.1" in refused("resume", run, "train.lr=0.1")
    assert "precision changed from fp32 to bf16" in refused("resume", run, "precision=bf16")
    assert "cannot change in mid-run" in refused("resume", run, "method=lora", "--allow-changes")
    assert "beyond the 2 steps" in refused("resume", run, "train.steps=2")
    same = shutil.copy(world.folder / "train.jsonl", tmp_path / "data.jsonl")
    write_only("resume", run, f"data.path={same}")
    tiny.write_jsonl(same, tiny.rows(reference.ROWS, seed=5))
    assert "training data is not what the run has trained on" in refused("resume", run)
    assert "Going on although the training data" in write_only("resume", run, "--allow-changes").out
    run_together([run])
    assert len(metrics(run)) == 6


def test_a_finished_run_is_extended_and_a_damaged_checkpoint_is_passed_over(pairs, tmp_path):
    run = Path(shutil.copytree(pairs / "single", tmp_path / "run"))
    assert "has finished its 6 steps" in call("resume", run).out
    assert "already holds a run" in refused(f"recipe={run / 'recipe.yaml'}", f"output_dir={run}")
    shard = run / "checkpoints/step-6/__0_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-9] + b"bit flips")
    assert "step-6 is damaged" in call("export", run).out
    output = launch("resume", run, "train.steps=8").out
    assert "8 steps instead of 6. The cosine schedule is stretched" in output
    assert "step-6 is damaged: __0_0.distcp fails its checksum" in output
    assert "Going on from step 3 of 8" in output
    assert [line["step"] for line in metrics(run)] == list(range(1, 9))
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["damaged-step-6", "step-6", "step-8"]


def test_best_checkpoint_is_kept(faulty, tmp_path):
    run = tmp_path / "run"
    noisy = ["train.lr=0.5", "train.schedule=constant", "train.steps=12", "eval.every=1steps"]
    write_only(*faulty, *noisy, "hardware=cpu", "checkpoint.keep=1", "checkpoint.keep_best=true", f"output_dir={run}")
    run_together([run])
    best = min(metrics(run), key=lambda line: line["eval_loss"])["step"]
    assert best < 12
    assert {path.name for path in (run / "checkpoints").iterdir()} == {f"step-{best}", "step-12"}
    assert f"Wrote step {best}" in call("export", run, "--checkpoint", "best").out


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def all_gone(processes):
    return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)


@pytest.mark.cold
@pytest.mark.sweep
def test_signals_stops_and_kills_lose_nothing(faulty, hold, tmp_path):
    """One run is interrupted in every way in turn, and still ends as the unbroken one does."""
    arguments = [*faulty, "hardware=2cpu", "train.steps=40", "checkpoint.every=4steps", "task.args.dropout=0.2"]
    unbroken, run = tmp_path / "unbroken", tmp_path / "runs/run"
    write_only(*arguments, f"output_dir={unbroken}")
    run_together([unbroken])
    command = [*arguments, f"task.args.hold={hold}", f"output_dir={run}"]

    def under_way():
        steps, process = len(metrics(run)), start(*command)
        wait_until(lambda: len(metrics(run)) == steps + 2)
        command[:] = ["resume", run]
        return process, descendants(process)

    for stop, step in ((signal.SIGINT, 3), (signal.SIGTERM, 6), ("stop", 9)):
        process, _ = under_way()
        if stop == "stop":
            assert "in use by another launch" in refused("resume", run)
            assert "running" in call("status", run).out
            assert "The run is stopped" in call("stop", run).out
        else:
            process.send_signal(stop)
        output = process.communicate(timeout=TIMEOUT)[0]
        assert process.returncode == 0
        assert f"launch resume {run}" in output
        assert metrics(run)[-1]["step"] == step
        assert (run / f"checkpoints/step-{step}").is_dir()

    process, workers = under_way()
    process.kill()
    process.communicate()
    assert len(workers) >= 3
    wait_until(lambda: all_gone(workers), 10)
    assert "failed" in call("runs").out

    hold.unlink()
    assert "Finished 40 steps" in launch(*command).out
    assert_same(run, unbroken, 0)


@pytest.mark.cold
@pytest.mark.sweep
def test_second_ctrl_c_stops_at_once(faulty, tmp_path):
    process = start(*faulty, "hardware=cpu", "task.args.pause=300", f"output_dir={tmp_path / 'run'}")
    next(line for line in process.stdout if line.startswith("Training for"))
    workers = descendants(process)
    process.send_signal(signal.SIGINT)
    next(line for line in process.stdout if "Ctrl-C again" in line)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=30) == 130
    assert all_gone(workers)
    assert "Stopped at once" in process.stdout.read()


def test_a_result_without_checkpoints_is_never_trained_over(pairs, tmp_path):
    run = Path(shutil.copytree(pairs / "single", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints")))
    assert "would start again from step 1" in refused("resume", run, "train.steps=9")
    assert "would start again from step 1" in execute(sys.executable, "-m", "launcher.train", run, expect=2).err


def test_moved_data_keeps_its_settings_and_a_changed_base_is_noticed(world, tmp_path):
    model, run = Path(shutil.copytree(world.model, tmp_path / "model")), tmp_path / "run"
    settings = [
        "data.split=train[:8]",
        "train.epochs=1",
        "train.global_batch_size=2",
        "train.warmup=50%",
        "eval.size=0",
    ]
    call("plan", *world.basics, f"model.name={model}", *settings, "hardware=cpu", "--out", run)
    run_together([run])
    moved = shutil.copy(world.folder / "train.jsonl", tmp_path / "moved.jsonl")
    call("resume", run, f"data.path={moved}", "train.epochs=3", "--no-start")
    spec = read_json(run / "plan.json")["spec"]
    assert (spec["data"]["split"], spec["train"]["warmup"]) == ("train[:8]", "2steps")
    assert "stopped" in call("status", run).out
    tiny.save_model(model, seed=1)
    assert "the weights of model.name have changed" in refused("resume", run)
    assert "have changed since these adapters" in refused("export", run)


def test_default_learning_rate_follows_a_method_changed_before_any_checkpoint(world):
    write_only(*world.basics, "method=full", "output_dir=run")
    write_only("resume", "run", "method=lora")
    assert read_json("run/plan.json")["spec"]["train"]["lr"] == 2e-4


def test_a_copy_of_a_folder_does_not_own_its_job(faulty):
    call("plan", *faulty, "--out", "run")
    RunFolder(Path("run")).set_status(state="queued", job="7")
    assert RunFolder(Path(shutil.copytree("run", "copy"))).status().job is None
    assert RunFolder(Path("run").rename("moved")).status().job == "7"
