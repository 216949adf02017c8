"""The predicted time and cost, and the time limit that follows from them."""

import math

import pytest

from launcher.schedulers.slurm import commands
from launcher.schedulers.slurm.time_limit import choose_limit, limit_seconds
from launcher.spec.compose import compose
from launcher.spec.schema import Slurm

from support.commands import call, plan, read_json

LLAMA = ["recipe=lora_llama8b", "hardware.gpu_model=h100_80gb", "data.max_length=4096"]


def test_the_traced_work_is_that_of_the_usual_formula():
    from launcher.plan.workload import Pass
    from launcher.tasks.causal_lm.workload import language_facts

    spec = compose([*LLAMA, "method=full"])
    parts = language_facts(spec, None).workload(spec, "bf16").trace(Pass(8192, False, flash=True)).work.values()
    weights = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336) + 4096 * 128256
    assert sum(each.products for each in parts) == pytest.approx(6 * weights * 8192, rel=0.005)
    # Two products forward and five backward, over half of the pairs.
    assert sum(each.attention for each in parts) == pytest.approx(32 * 7 * 4096 * 4096 * 8192)


def test_a_plan_has_the_speed_that_an_h100_was_measured_at_and_its_cost():
    made = plan(
        *LLAMA, "hardware=1gpu", "speed.fused=false", "train.global_batch_size=2", "hardware.price_per_gpu_hour=3"
    )
    assert made["tokens_per_second"] == pytest.approx(10_500, rel=0.15)  # benchmarks/README.md
    assert made["step_seconds"] * made["tokens_per_second"] == pytest.approx(2 * 4096)
    assert made["total_seconds"] == pytest.approx(made["step_seconds"] * 20_000 / 2)
    assert made["cost"] == pytest.approx(3 * made["total_seconds"] / 3600)
    assert 16 * 10**9 < made["least_bytes"] < made["ranks"][0]["peak_bytes"] / 2


def test_a_comparison_shows_what_a_slow_network_costs():
    job = [*LLAMA, "method=full", "hardware=4nodes_4xa100_40gb", "strategy=fsdp", "hardware.price_per_gpu_hour=2"]
    header, slow, fast = call("plan", "-m", *job, "hardware.network_gbit=10,1600").out.strip().splitlines()
    assert header.split()[-3:] == ["tokens/s", "time", "cost"]
    assert float(slow.split()[-1].replace(",", "")) > 10 * float(fast.split()[-1])


@pytest.mark.slow
def test_a_run_records_its_speed_beside_the_prediction(real_run):
    record, planned = (read_json(real_run("single") / name) for name in ("speed.json", "plan.json"))
    assert record["predicted"]["step_seconds"] == planned["step_seconds"] > 0
    assert record["measured"]["total_seconds"] == pytest.approx(6 * record["measured"]["step_seconds"])
    assert "predicted" in next(
        line for line in call("status", real_run("single")).out.splitlines() if "tokens/s  " in line[:12]
    )


def test_a_time_limit_covers_the_range_and_a_shorter_one_foresees_requeues(monkeypatch):
    monkeypatch.setattr(commands, "most_time", lambda partition: {"short": "2:00:00"}.get(partition, "infinite"))
    limit, told = choose_limit(Slurm(), 4 * 3600, 1.25)
    assert (limit, told.endswith("Expect no requeue.")) == ("5:30:00", True)
    limit, told = choose_limit(Slurm(partition="short"), 4 * 3600, 1.25)
    assert (limit, told.endswith("Expect 1 to 2 requeues.")) == ("2:00:00", True)
    assert choose_limit(Slurm(time="1-00"), 60, 1.25)[0] == "1-00"
    spellings = ["90", "1:30", "1:30:00", "2-1", "2-1:30", "0", "infinite"]
    assert list(map(limit_seconds, spellings)) == [5400, 90, 5400, 176400, 178200, math.inf, math.inf]
