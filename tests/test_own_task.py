"""A user's own model and loss: the two examples, and tasks that misbehave."""

import importlib.util
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_model

from launcher.check import reference
from launcher.check.batch import run_together
from launcher.plan.estimate.trace import NO_TRACE

from support.commands import ROOT, call, curve, metrics, plan, read_json, refused, write_only
from support.sweep import sampled

LONG, CAPTIONS = ROOT / "examples/long_sequence", ROOT / "examples/prefix_captioning"
EXAMPLES = {
    "long": (
        LONG / "fixed.yaml",
        "LongSequence",
        {"dense_mask": False, "length": 24, "width": 16, "layers": 2, "heads": 2},
    ),
    "masked": (
        LONG / "broken.yaml",
        "LongSequence",
        {"dense_mask": True, "length": 24, "width": 16, "layers": 2, "heads": 2},
    ),
    "captions": (CAPTIONS / "recipe.yaml", "PrefixCaptioning", {"width": 16, "layers": 2}),
}
CASES = [(name, strategy, "fp32") for name in EXAMPLES for strategy in ("ddp", "fsdp", "zero2", "zero3")]
CASES += [(name, strategy, "bf16") for name in ("long", "captions") for strategy in ("ddp", "fsdp", "zero3")]
CASES = sampled(
    CASES,
    [("long", "fsdp", "fp32"), ("masked", "zero3", "fp32"), ("captions", "ddp", "fp32"), ("captions", "zero3", "bf16")],
)

TEMPLATE = """
import torch
from torch import nn
from launcher import Task

class Mine(Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(4, 8), {layer}, nn.Linear(8, 1))
    def examples(self, split):
        return list(torch.randn(16, 4, generator=torch.Generator().manual_seed(0))) if split == "train" else []
    def collate(self, examples):
        return torch.stack(examples)
    def count(self, batch):
        return len(batch)
    def loss(self, model, batch):
        return {loss}
"""


def mine(layer="nn.Tanh()", loss="model(batch).square().sum()"):
    Path("mine.py").write_text(TEMPLATE.format(layer=layer, loss=loss))
    return ["task.target=mine.py:Mine", "hardware=cpu", "train.lr=0.01"]


def test_one_huge_activation_is_refused_with_the_tensor_and_its_line():
    message = refused("plan", f"recipe={LONG / 'broken.yaml'}", "hardware=4nodes_4xa100_40gb")
    line = int(
        re.search(
            r"One tensor takes 28.8 GiB: float32 of shape \(88000, 88000\), made at .*task.py, line (\d+)", message
        )[1]
    )
    assert "attn_mask=future" in (LONG / "task.py").read_text().splitlines()[line - 1]
    assert "more GPUs or other wrapping will not help" in message
    assert "is_causal=True" in message


def test_the_examples_plan_every_rank():
    fixed = plan(f"recipe={LONG / 'fixed.yaml'}", "hardware=4nodes_4xa100_40gb", "strategy=fsdp")
    assert (fixed["world_size"], fixed["precision"], fixed["model"]["block_classes"]) == (16, "bf16", ["CausalBlock"])
    captions = plan(f"recipe={CAPTIONS}", "hardware=2nodes_3xa6000", "precision=fp16")
    assert (captions["ranks_per_node"], captions["strategy"], captions["offload"]) == ([3, 3], "zero2", "optimizer")
    assert not captions["warnings"]


@pytest.fixture(scope="module")
def runs(once):
    def make(folder):
        for name, strategy, precision in CASES:
            recipe, _, arguments = EXAMPLES[name]
            own = [f"task.args.{key}={value}" for key, value in arguments.items()]
            settings = [each for each in reference.SETTINGS if not each.startswith("lora")]
            layout = [
                "hardware=2cpu",
                f"strategy={strategy}",
                "offload=auto",
                f"precision={precision}",
                "train.schedule=cosine",
            ]
            write_only(
                f"recipe={recipe}", *own, *settings, *layout, f"output_dir={folder / f'{name}-{strategy}-{precision}'}"
            )
        run_together([folder / "-".join(case) for case in CASES])

    return once("examples", make)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "strategy", "precision"), CASES)
def test_examples_match_a_plain_loop(name, strategy, precision, runs):
    recipe, kind, arguments = EXAMPLES[name]
    source = importlib.util.spec_from_file_location("example", recipe.with_name("task.py"))
    source.loader.exec_module(module := importlib.util.module_from_spec(source))
    task, run = getattr(module, kind)(**arguments), runs / f"{name}-{strategy}-{precision}"
    torch.manual_seed(0)
    model, examples = task.build_model(), list(task.examples("train"))

    def mean_loss(chosen):
        batch = task.collate(list(chosen))
        return task.loss(model, batch) / task.count(batch)

    expected = reference.train(model, lambda index: mean_loss(reference.step_rows(examples, index)))
    if precision == "bf16":
        assert curve(run, "loss") == pytest.approx(curve(expected, "loss"), rel=0.05)
        return
    assert curve(run) == pytest.approx(curve(expected), abs=1e-4)
    model = task.build_model()
    load_model(model, run / "model/model.safetensors")
    assert mean_loss(task.examples("eval")).item() == pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-4)
    share = read_json(run / "placement.json")[0]["parameter_bytes"] / sum(
        4 * each.numel() for each in model.parameters()
    )
    assert share == pytest.approx(0.5 if strategy in ("fsdp", "zero3") else 1, abs=0.01)


@pytest.mark.slow
def test_the_fix_to_case_d_changes_no_result(runs):
    assert curve(runs / "long-ddp-fp32") == pytest.approx(curve(runs / "masked-ddp-fp32"), abs=1e-4)


def test_a_task_that_cannot_be_traced_says_so():
    planned = plan(*mine(loss="model(batch).sum() * (2 if batch.sum() > 0 else 1)"))
    assert re.search(r"cannot be traced .*mine.py, line 16.*trial step", planned["warnings"][0])


def test_gradient_checkpointing_can_be_asked_for_where_nothing_was_traced():
    assert NO_TRACE.in_backward(checkpointed=2) == 0


def test_each_ranks_whole_copy_of_the_model_is_counted(faulty):
    planned = plan(*faulty, "hardware=8gpu", "strategy=fsdp", "task.args.width=2000")
    assert planned["host_parts"]["loading"] == 8 * 4 * planned["model"]["parameters"]


def test_what_makes_results_depend_on_hardware_is_named():
    assert plan(*mine())["variations"] == []
    assert "BatchNorm" in plan(*mine("nn.BatchNorm1d(8)"))["variations"][0]
    assert "dropout" in plan(*mine("nn.Dropout(0.1)"))["variations"][0]


def test_mistakes_in_a_task_are_refused_with_their_line():
    assert "no such file" in refused("task.target=nowhere.py:Mine")
    assert "no class Other" in refused(*mine(), "task.target=mine.py:Other")
    assert "takes no arguments" in refused(*mine(), "task.args.width=3")
    assert "mine.py, line 8" in refused(*mine("nn.Nothing()"))
    assert "must return one number" in call("plan", *mine(loss="model(batch)"), expect=2).err
    assert "would have no effect" in refused(*mine(), "data.path=a.csv")


@pytest.mark.slow
def test_source_is_saved_and_used_once_the_original_has_changed():
    arguments = [*mine("nn.BatchNorm1d(8)"), "train.steps=4", "checkpoint.every=2steps"]
    write_only(*arguments, "output_dir=run")
    write_only(*arguments, "method=lora", "lora.r=2", "output_dir=adapted")
    run_together([Path("run").absolute(), Path("adapted").absolute()])
    expected = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
    load_model(expected, "adapted/model/model.safetensors")
    load_model(expected, "run/model/model.safetensors")
    assert expected[1].num_batches_tracked == 4, "the trial step leaves no trace"

    unbroken = Path("run/model/model.safetensors").read_bytes()
    shutil.rmtree("run/checkpoints/step-4"), shutil.rmtree("run/model")
    mine(loss="model(batch).sum()")
    assert "the copy in" in write_only("resume", "run").out
    run_together([Path("run").absolute()])
    assert Path("run/model/model.safetensors").read_bytes() == unbroken
