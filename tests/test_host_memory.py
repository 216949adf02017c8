"""What crosses between the host and the device: mapped weights, micro-batches and checkpoints."""

import os
import resource
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from launcher.check import tiny
from launcher.mesh import DDP, FSDP, Mesh
from launcher.models.blocks import find_blocks
from launcher.models.loading import read_ahead
from launcher.models.loading.load import load_mapped
from launcher.models.loading.place import Placement
from launcher.optimizers.adamw import AdamW
from launcher.plan.estimate.memory import MemoryModel
from launcher.plan.layout import Layout
from launcher.results.weights import SavedTensors
from launcher.spec.compose import compose
from launcher.tasks.causal_lm.workload import language_facts
from launcher.train import writer

from support.commands import execute, launch, write_only

GIB = 2**30


def test_each_block_is_read_in_order_before_it_is_touched(tmp_path, monkeypatch):
    tiny.save_model(tmp_path, hidden_size=256, intermediate_size=2048, num_hidden_layers=4)
    model = load_mapped(
        tmp_path, tiny.config(hidden_size=256, intermediate_size=2048, num_hidden_layers=4), torch.float32, False
    )
    with (tmp_path / "model.safetensors").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    reads, real = [], read_ahead._read
    monkeypatch.setattr(read_ahead, "_read", lambda extents: (reads.append(extents), real(extents)))
    faults = []

    def placed(*_):
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_majflt)

    Placement(torch.device("cpu"), torch.float32, torch.float32).apply(model, list(find_blocks(model).values()), placed)
    assert faults[-1] == faults[0], "after the first block, which also loads torch's own code"
    content = (tmp_path / "model.safetensors").read_bytes()
    second = [each for name, each in load_file(tmp_path / "model.safetensors").items() if ".layers.1." in name]
    assert sorted(content[at : at + size] for _, at, size in reads[1]) == sorted(
        each.numpy().tobytes() for each in second
    )
    assert sum(extent.size for extents in reads for extent in extents) == 4 * model.num_parameters()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_save_holds_one_files_copies_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHECKPOINT_FILE_BYTES", 1000)
    state = {f"tensor{index}": torch.randn(size) for index, size in enumerate([100] * 9 + [400, 50])}
    copies, most = weakref.WeakValueDictionary(), [0]

    def as_from_a_card(tensor):
        copies[len(most)] = copy = tensor.clone()
        most.append(sum(each.nbytes for each in copies.values()))
        return copy

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "cpu", as_from_a_card)
        dcp.save(state, storage_writer=writer.BoundedWriter(tmp_path / "whole"), no_dist=True)
    assert max(most) == 1600, "the one tensor that is larger than a file"
    read = {name: torch.empty_like(each) for name, each in state.items()}
    SavedTensors(tmp_path / "whole").fill(read)
    torch.testing.assert_close(read, state, atol=0, rtol=0)

    dcp.save(state, storage_writer=writer.BoundedWriter(tmp_path / "trial", only_largest=True), no_dist=True)
    (only,) = (tmp_path / "trial").glob("*.distcp")
    assert only.stat().st_size > 1600


def test_plan_counts_a_saves_host_copies():
    workload = language_facts(spec := compose(["recipe=full_gemma2b"]), None).workload(spec, "bf16")
    host = MemoryModel(workload, Layout(Mesh(FSDP, 1, 32), "none", "bf16"), AdamW(), "cuda")
    assert host._staged == GIB / 2, "one file"
    host = MemoryModel(workload, Layout(Mesh(DDP, 8, 1), "none", "bf16"), AdamW(), "cuda")
    assert host.host(8, 0)["saving"] == 8 * 256000 * 2304 * 4, "each rank may get the embedding, which outgrows a file"


RECORD_MOVES = """
import json, sys
from launcher.check import batch
from launcher.train import passes
from launcher.train.strategies.native import Native

def logged(name, function):
    def call(*arguments):
        print(name, file=open("calls", "a"), flush=True)
        return function(*arguments)
    return call

passes.to_device, Native.accumulate = logged("move", passes.to_device), logged("pass", Native.accumulate)
batch._work("0", "run")
"""


@pytest.mark.slow
def test_one_micro_batch_is_on_the_device_at_a_time(faulty):
    write_only(*faulty, "hardware=cpu", "train.steps=1", "eval.size=0", "memory.micro_batch_tokens=1", "output_dir=run")
    execute(sys.executable, "-c", RECORD_MOVES)
    assert Path("calls").read_text().split() == ["move", "pass"] * (3 + 4)


@pytest.mark.slow
def test_save_that_cannot_work_fails_before_step_1(faulty):
    write_only(*faulty, "hardware=cpu", "task.args.width=400", "output_dir=run")

    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    told = launch("resume", "run", expect=1, preexec_fn=small_files).err
    assert "during the trial save" in told
    assert not Path("run/metrics.jsonl").exists()
    assert list(Path("run/checkpoints").iterdir()) == []
