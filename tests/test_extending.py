"""One idea has one home."""

import ast
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers import AutoTokenizer

from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.mesh import PRESETS
from launcher.objectives import objectives
from launcher.optimizers import optimizers

from support.commands import ROOT, curve, execute, metrics, read_json, write_only

SOURCE = ROOT / "src/launcher"


def focal_reference(world, monkeypatch):
    model, tokenizer = reference.load(world.model), AutoTokenizer.from_pretrained(world.model)

    def loss(index):
        batch = reference.padded(tokenizer, reference.step_rows(world.rows, index))
        trained = batch["labels"][:, 1:] >= 0
        logits, labels = model(**batch).logits[:, :-1][trained], batch["labels"][:, 1:][trained]
        right = logits.softmax(dim=-1).gather(1, labels[:, None])[:, 0]
        return ((1 - right) ** 3 * functional.cross_entropy(logits, labels, reduction="none")).mean()

    monkeypatch.setattr(torch.optim, "AdamW", torch.optim.Adamax)
    return reference.train(model, loss)


def add_the_guides_files(*names):
    """To a copy of the package, which `python -m` finds in the current folder. No other file is edited."""
    shutil.copytree(SOURCE, "launcher")
    for name in ("recipes", "conf"):
        shutil.copytree(ROOT / name, f"launcher/{name}")
    blocks = re.findall(r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    for name in names:
        with Path("launcher", name).open("x") as file:
            file.write(dict(blocks)[name])


def launch(*arguments):
    return execute(sys.executable, "-m", "launcher", *arguments, env=os.environ).out


@pytest.mark.slow
@pytest.mark.sweep
def test_the_guides_objective_and_optimizer_are_one_file_each(world, monkeypatch):
    add_the_guides_files("objectives/focal.py", "optimizers/adamax.py")
    chosen = ["objective=focal", "focal.gamma=3", "train.optimizer=adamax", "method=full", "hardware=2cpu"]
    launch(*world.arguments, *chosen, "strategy=fsdp", "train.steps=3", "train.decay_steps=6", "output_dir=run")
    plan = read_json("run/plan.json")
    assert plan["ranks"][0]["parts"]["optimizer"] == pytest.approx(plan["model"]["parameters"] * 2 * 4 / 2, rel=0.01)
    assert "Going on from step 3" in launch("resume", "run", "train.steps=6", "hardware=cpu", "strategy=single")
    assert curve(Path("run")) == pytest.approx(curve(focal_reference(world, monkeypatch)), abs=1e-4)
    assert all(line["cross_entropy"] > line["loss"] for line in metrics("run"))


def weighted_reference(world, rows):
    """Each step takes the rows that have had the fewest tokens, and each row's loss counts by its weight."""
    model, tokenizer = reference.load(world.model), AutoTokenizer.from_pretrained(world.model)
    seen = [0] * len(rows)

    def loss(index):
        chosen = sorted(range(len(rows)), key=seen.__getitem__)[: reference.BATCH]
        batch = reference.padded(tokenizer, [rows[each] for each in chosen])
        for each, mask in zip(chosen, batch["attention_mask"], strict=True):
            seen[each] += int(mask.sum())
        labels, weights = batch["labels"][:, 1:], torch.tensor([rows[each]["weight"] for each in chosen])
        losses = functional.cross_entropy(model(**batch).logits[:, :-1].mT, labels, reduction="none")
        return (losses * weights[:, None]).sum() / (labels >= 0).sum()

    return reference.train(model, loss), seen


@pytest.mark.slow
def test_the_guides_row_format_and_step_source_are_one_file_each(world):
    add_the_guides_files("data/formats/weighted.py", "data/step_sources/least_seen.py", "objectives/weighted.py")
    rows = [row | {"weight": 0.25 * number} for number, row in enumerate(world.rows, 1)]
    tiny.write_jsonl(Path("rows.jsonl"), rows)
    job = [world.basics[0], "data.path=rows.jsonl", "hardware.cache_dir=cache", *reference.SETTINGS, "eval.size=0"]
    job += ["objective=weighted", "method=full", "train.decay_steps=6"]
    launch(*job, "hardware=2cpu", "strategy=fsdp", "train.steps=3", "output_dir=run")
    assert "Going on from step 3" in launch("resume", "run", "train.steps=6", "hardware=cpu", "strategy=single")
    expected, seen = weighted_reference(world, rows)
    assert curve(Path("run")) == pytest.approx(curve(expected), abs=1e-4)
    assert read_json("run/checkpoints/step-6/checkpoint.json")["source_state"] == {"tokens_seen": seen}


RANDOM_WALK = """
import os, torch
from faulty_task import Faulty
from launcher.data.step_sources.base import Selection, StepSource

class Walk(StepSource):
    place, total_steps, fault = 0.0, 4, None

    def step(self, number):
        examples = self.place + torch.randn(4, 3)
        self.place = float(examples.mean())
        return Selection.of(list(examples), [1] * 4)

    def state_dict(self):
        faults = {"by-rank": os.environ.get("RANK"), "tensor": torch.zeros(1)}
        return {"place": faults.get(self.fault, self.place)}

    def load_state_dict(self, state):
        self.place = state["place"]

class Walking(Faulty):
    def step_source(self, examples, spec):
        source = Walk(examples, spec, ())
        source.fault = self.fault
        return source
"""


@pytest.mark.slow
def test_a_tasks_own_source_makes_examples_and_its_state_is_the_runs():
    shutil.copy(ROOT / "tests/support/faulty_task.py", ".")
    Path("walk.py").write_text(RANDOM_WALK)
    job = ["task.target=walk.py:Walking", "train.global_batch_size=4", "train.lr=0.01", "checkpoint.every=2steps"]
    write_only(*job, "hardware=cpu", "output_dir=alone")
    run_together([Path("alone")])
    shutil.copytree("alone", "resumed", ignore=shutil.ignore_patterns("step-4", "model", "status.json"))
    write_only("resume", "resumed", "hardware=2cpu")
    for fault in ("by-rank", "tensor"):
        write_only(*job, "hardware=2cpu", f"task.args.fault={fault}", f"output_dir={fault}")
    run_together([Path("resumed"), Path("by-rank"), Path("tensor")])
    assert "Going on from step 2" in Path("resumed/events.jsonl").read_text()
    assert curve(Path("resumed")) == pytest.approx(curve(Path("alone")), abs=1e-5)
    for fault, told in (("by-rank", "differs between ranks"), ("tensor", "cannot be saved")):
        assert f"the state of Walk {told}" in Path(fault, "error.txt").read_text()
        assert not Path(fault, "metrics.jsonl").exists(), "before step 1"


def files_with(pattern):
    texts = {str(path.relative_to(SOURCE)): path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py")}
    return sorted(name for name, text in texts.items() if re.search(pattern, text))


def test_each_seam_is_crossed_in_one_file():
    assert files_with(r"\.forward = ") == ["models/forward.py"]
    assert files_with(r"objective\.(pairs|labels|scores)\b") == []


def name_tests(path, names):
    """Comparisons with one of the names, and tests of whether `task.target` is set."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        is_prefix_test = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith")
        if is_prefix_test or isinstance(node, ast.Compare | ast.MatchValue):
            texts = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            if texts & names:
                yield ast.unparse(node)
        conditions = (
            [getattr(node, "test", None), *getattr(node, "values", ())]
            if not isinstance(node, ast.JoinedStr | ast.Dict)
            else []
        )
        for condition in filter(None, conditions):
            if re.fullmatch(r"(not )?[\w.]*task\.target( is( not)? None)?", ast.unparse(condition)):
                yield ast.unparse(condition)


def test_no_code_asks_for_a_name_outside_its_home():
    names = {*PRESETS, "zero", *objectives(), *optimizers()}
    Path("bad.py").write_text(
        "a = plan.strategy in ('fsdp', 'hsdp')\nif not spec.task.target: b = c.startswith('zero')"
    )
    assert len(list(name_tests(Path("bad.py"), names))) == 3
    # The doctor and the importer read other tools' files, whose words happen to be the same.
    files = [path for path in SOURCE.rglob("*.py") if path.parent.name not in ("doctor", "importer")]
    found = {str(path.relative_to(SOURCE)): list(name_tests(path, names)) for path in files}
    assert {name: tests for name, tests in found.items() if tests} == {
        # Of what a release stored, which no new objective changes.
        "migration.py": ["spec['objective'] != 'dpo'", "spec['objective'] == 'classify'"],
    }
