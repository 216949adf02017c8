"""Workers that import during planning, the trial step, threads, and kernels that are kept between runs."""

import os
import sys
from pathlib import Path

import psutil
import pytest
import torch

from launcher.api.display import Display
from launcher.api.planning import inventory_here, plan_to_train_here
from launcher.api.training import train_anew
from launcher.plan.trial import tries_fullest
from launcher.run.starting import standing_by
from launcher.spec.compose import compose
from launcher.train.pinning import pin_in_place

from support.commands import curve, execute, plan, refused, wait_until


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_the_waiting_workers_take_the_run_only_if_they_are_those_of_its_plan(threads, faulty):
    spec = compose([*faulty, "hardware=cpu", "output_dir=a run's $folder", "hardware.env.OMP_NUM_THREADS=1"])
    planned = plan_to_train_here(spec.replace({"hardware.env": {"OMP_NUM_THREADS": threads}}), Display())
    with standing_by(spec, inventory_here(spec)) as standby:
        folder = train_anew(planned, "", Display(), standby)
        assert (standby.process.returncode == 0) == (threads == 1)
    assert (folder.status().state, len(curve(folder.path, "loss"))) == ("finished", 6)


def test_a_refusal_leaves_no_worker_behind(world):
    before = psutil.Process().children(recursive=True)
    assert "no such layer" in refused(*world.basics, "hardware=cpu", "lora.targets=nonesuch")
    wait_until(lambda: set(psutil.Process().children(recursive=True)) <= set(before))


def test_the_users_threads_are_respected(world, monkeypatch):
    job = [*world.basics, "hardware=cpu"]
    monkeypatch.setattr("launcher.hardware.host.usable_cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert plan(*job)["threads"] == 8
    monkeypatch.setenv("OMP_NUM_THREADS", "3,1")
    planned = plan(*job, "--out", "run")
    assert "OMP_NUM_THREADS=3 leaves 5 of the 8 cores idle." in planned["warnings"]
    assert "export OMP_NUM_THREADS=3\n" in Path("run/torchrun.sh").read_text()
    assert plan(*job, "hardware.env.OMP_NUM_THREADS=2")["threads"] == 2
    monkeypatch.setenv("OMP_NUM_THREADS", "all")
    assert "no number of threads" in refused("plan", *job)


def test_the_fullest_pass_is_left_out_only_where_it_is_long_and_shows_little(world):
    planned = plan_to_train_here(compose([*world.arguments, "hardware=cpu"]), Display())
    (rank,), data = planned.ranks, planned.data
    slow = planned.model_copy(update={"tokens_per_second": rank.micro_batch_tokens / 60})
    tight = slow.model_copy(update={"ranks": (rank.model_copy(update={"capacity_bytes": rank.peak_bytes}),)})
    alike = tight.model_copy(update={"data": data.model_copy(update={"tokens": data.examples * data.longest})})
    assert [tries_fullest(each) for each in (planned, slow, tight, alike)] == [True, False, True, False]


def test_pinned_memory_is_released_before_it_is_freed(monkeypatch):
    """The driver is a stand-in."""
    pinned = {}

    class Runtime:
        def cudaHostRegister(self, address, size, flags):
            pinned[address] = size
            return 0

        cudaHostUnregister = staticmethod(pinned.pop)

    monkeypatch.setattr(torch.cuda, "cudart", Runtime)
    shard = torch.empty(3 * 2**18)
    assert pin_in_place([shard[:-1], shard[1:], torch.empty(8)]) == 0
    assert pinned == {shard.data_ptr(): 3 * 2**20}
    del shard
    assert not pinned


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.sweep
def test_a_second_run_on_a_fresh_node_compiles_nothing(world):
    environment = {name: value for name, value in os.environ.items() if name != "TORCHDYNAMO_DISABLE"}
    job = [*world.arguments, "hardware=cpu", "hardware.cache_dir=cache", "speed.fused=true", "train.steps=1"]
    logs = []
    for name in ("first", "second"):
        fresh = {
            "TORCHINDUCTOR_CACHE_DIR": str(Path(f"{name}-node").absolute()),
            "TORCH_LOGS": "torch._inductor.codecache",
        }
        execute(sys.executable, "-m", "launcher", *job, f"output_dir={name}", env=environment | fresh, timeout=900)
        logs.append(Path(name, "logs/rank-0.log").read_text() + Path(name, "logs/torchrun.log").read_text())
    assert ["fx graph cache miss" in each for each in logs] == [True, False]
    assert "fx graph cache hit" in logs[1]
