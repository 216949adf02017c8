"""Tokens that travel to their experts, against plain PyTorch in one process."""

import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from test_experts import PEFT, SHAPES, save_models

from launcher.check import reference, tiny
from launcher.check.batch import run_together

from support import rl
from support.commands import curve, launch, metrics, plan, read_json, refused, write_only
from support.models import on, train_all
from support.sweep import sampled

slow = pytest.mark.slow
LAYOUTS = {
    "2": [*on("fsdp"), "parallel.expert=2"],
    "2_context": [*on("fsdp"), "parallel.expert=2", "parallel.context=2"],
    "2_recomputed": [*on("fsdp"), "parallel.expert=2", "memory.activation_checkpointing=true", "memory.tiled_mlp=true"],
    "2_offloaded": [*on("fsdp"), "parallel.expert=2", "offload=all"],
    "4": [*on("fsdp", 4), "parallel.expert=4"],
    "4_in_pairs": [*on("fsdp", 4), "parallel.expert=2"],
    "4_hybrid": [*on("hsdp", 4), "parallel.expert=2"],
}
RUNS = sampled(
    [
        f"{kind}-{method}-{layout}"
        for kind in SHAPES
        for method in ("full", "lora")
        for layout in LAYOUTS
        if kind == "qwen3_moe" or layout in ("2", "4")
    ],
    [
        "qwen3_moe-full-2",
        "qwen3_moe-lora-2_recomputed",
        "qwen3_moe-full-4_in_pairs",
    ],
)
LARGE = ["model.name=Qwen/Qwen3-30B-A3B", "method=full", "data.max_length=4096", "train.global_batch_size=32"]
LARGE += ["hardware.gpu_model=h100_80gb", "hardware.devices_per_node=8", "hardware.host_ram_gib=1024"]


@pytest.fixture(scope="module")
def models(once):
    return once("expert models", save_models)


@pytest.fixture(scope="module")
def runs(once, world, models):
    def arguments(name):
        kind, method, layout = name.split("-")
        adapted = ["lora.experts=true"] if method == "lora" else []
        return [*world.arguments, f"model.name={models / kind}", f"method={method}", *adapted, *LAYOUTS[layout]]

    return once("expert parallelism", lambda folder: train_all(folder, {name: arguments(name) for name in RUNS}))


@pytest.fixture(scope="module")
def stock(world, models):
    @cache
    def trained(kind, method):
        return reference.fine_tune(
            models / kind, world.rows, PEFT if method == "lora" else None, experts_implementation="eager"
        )

    return lambda name: trained(*name.split("-")[:2])


@slow
@pytest.mark.parametrize("name", RUNS)
def test_losses_and_gradient_norms_are_those_of_one_process(name, runs, stock, world):
    """Step 3 has one example, so some ranks have no token of their own."""
    model, expected = stock(name)
    assert curve(runs / name) == pytest.approx(curve(expected), abs=1e-4)
    assert read_json(runs / name / "plan.json")["expert_size"] > 1
    loss = model(**reference.padded(tiny.tokenizer(), world.held_out)).loss.item()
    assert metrics(runs / name)[-1]["eval_loss"] == pytest.approx(loss, abs=1e-4)


@slow
def test_checkpoints_move_between_layouts(runs, stock, world, models):
    moves = {
        "qwen3_moe-full-4_in_pairs": [*on("fsdp"), "parallel.expert=2"],
        "qwen3_moe-full-2": [*on("zero3"), "parallel.expert=auto"],
        "qwen3_moe-lora-4": [*on("fsdp"), "parallel.expert=1"],
        "qwen3_moe-lora-2_recomputed": [*on("fsdp"), "parallel.expert=1"],
    }
    moves = {name: layout for name, layout in moves.items() if name in RUNS}
    for name, layout in moves.items():
        shutil.copytree(runs / name, name, ignore=shutil.ignore_patterns("step-6", "model", "status.json"))
        write_only("resume", name, *layout)
    run_together(list(map(Path, moves)))
    for name in moves:
        assert "Going on from step 3" in Path(name, "events.jsonl").read_text()
        assert curve(Path(name)) == pytest.approx(curve(stock(name)[1]), abs=1e-4)


@slow
def test_a_rank_whose_experts_never_get_a_token(world, models):
    model = reference.load(models / "gpt_oss")
    for layer in model.model.layers:
        layer.mlp.router.bias.data[2:] = -1e4
    model.save_pretrained(tiny.save_model(Path("model"), "gpt_oss", **SHAPES["gpt_oss"]))
    train_all(Path(), {"run": [*world.arguments, "model.name=model", "method=full", *LAYOUTS["2"]]})
    trained, expected = reference.fine_tune(Path("model"), world.rows, experts_implementation="eager")
    assert curve(Path("run")) == pytest.approx(curve(expected), abs=1e-4)
    assert {line["idle_experts"] for line in metrics("run")} == {0.5}
    name = "model.layers.0.mlp.experts.down_proj"
    torch.testing.assert_close(load_file("run/model/model.safetensors")[name][2:], trained.state_dict()[name][2:])


@slow
@pytest.mark.sweep
def test_rollouts_references_shared_experts_and_answers(world, models):
    shape = SHAPES["qwen3_moe"] | {"shared_expert_intermediate_size": 16, "vocab_size": 264}
    tiny.save_model(Path("shared"), "qwen2_moe", **shape)
    jobs = {
        "grpo": rl.job(world, f"model.name={models / 'qwen3_moe'}", "method=full"),
        "dpo": [*world.arguments, "model.name=shared", "method=full", "objective=dpo"],
        "sft": [*world.arguments, "model.name=shared", "method=full", "eval.score=exact", "eval.max_tokens=6"],
    }
    layouts = {"alone": on("single"), "spread": LAYOUTS["2"]}
    train_all(
        Path(), {f"{name}-{layout}": [*job, *keys] for name, job in jobs.items() for layout, keys in layouts.items()}
    )
    assert rl.rollouts("grpo-spread") == rl.rollouts("grpo-alone")
    for name in jobs:
        assert curve(Path(f"{name}-spread")) == pytest.approx(curve(Path(f"{name}-alone")), rel=1e-3, abs=1e-4)
    for layout in layouts:
        launch("eval", f"sft-{layout}")
    alone, spread = (read_json(f"sft-{layout}/evaluation.json")[0]["answers"] for layout in layouts)
    assert spread == alone != []


def test_the_planner_picks_it_where_it_is_faster():
    chosen, plain = plan(*LARGE), plan(*LARGE, "parallel.expert=1")
    assert (chosen["strategy"], chosen["expert_size"]) == ("fsdp", 8)
    assert chosen["tokens_per_second"] > plain["tokens_per_second"]


def test_refusals(world, models):
    job = ["plan", f"model.name={models / 'gpt_oss'}", "data.max_length=64", "parallel.expert=2"]
    assert "has no fused experts" in refused(*job, f"model.name={world.model}", *on("fsdp"))
    assert "quantised experts are not split" in refused(*job, "method=qlora", *on("fsdp"))
    assert "needs strategy=fsdp or hsdp" in refused(*job, *on("ddp"))
    assert "must divide the model's 4 experts" in refused(*job, *on("fsdp", 6))
