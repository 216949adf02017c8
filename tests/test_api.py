"""`Job` and `Run`, from a script, a Jupyter kernel and a Hydra application, and the hooks of a `Task`."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from jupyter_client.manager import run_kernel
from transformers import AutoTokenizer

from launcher import Job, Refusal, Run, RunFailed
from launcher.check import reference, tiny

from support.commands import ROOT, TIMEOUT, curve, execute, metrics

slow = pytest.mark.slow


def readme_example(world):
    """As it stands, with the names in it pointing at the tiny model and at CPUs."""
    job = Job(overrides=[*world.arguments, "method=full", "strategy=ddp"])
    recipe = job.spec.model_dump(mode="json", exclude_defaults=True, exclude={"hardware"})
    for name, content in {
        "recipes/qlora_llama7b": recipe,
        "conf/hardware/2gpu": {"device_type": "cpu", "devices_per_node": 2, "cache_dir": job.spec.hardware.cache_dir},
        "conf/hardware/4gpu": {"device_type": "cpu", "devices_per_node": 4},
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(f"{name}.yaml").write_text(json.dumps(content))
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    return code.replace("1e-4", str(reference.LR))


@slow
@pytest.mark.cold
@pytest.mark.sweep
def test_readme_example_as_a_script_with_no_main_guard(world, real_run):
    Path("script.py").write_text(readme_example(world))
    execute(sys.executable, "script.py")
    (run,) = Path("runs").iterdir()
    assert curve(run) == curve(real_run("ddp"))


@slow
@pytest.mark.sweep
def test_readme_example_in_a_jupyter_kernel(world, real_run):
    shown = []
    with run_kernel(cwd=str(Path.cwd()), env=os.environ | {"IPYTHONDIR": "ipython"}) as kernel:
        reply = kernel.execute_interactive(
            readme_example(world), timeout=TIMEOUT, output_hook=lambda told: shown.append(told["content"].get("text"))
        )
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "step 6/6" in "".join(filter(None, shown))
    (run,) = Path("runs").iterdir()
    assert curve(Run(run).metrics()) == curve(real_run("ddp"))


def test_values_are_typed_or_text():
    typed = {"train": {"lr": 1e-4, "warmup": 0.03, "steps": 5}, "lora.targets": ["q_proj"], "lora.dora": True}
    text = ["train.lr=1e-4", "train.warmup=0.03", "train.steps=5", "lora.targets=q_proj", "lora.dora=true"]
    spec = Job("quickstart", "2gpu", typed).spec
    assert (
        spec
        == Job("quickstart", "2gpu", text).spec
        == Job("quickstart", "2gpu", dict(each.split("=") for each in text)).spec
    )
    assert (spec.train.lr, spec.lora.targets, spec.lora.dora) == (1e-4, ("q_proj",), True)
    assert Job("qlora_llama7b", "2gpu").plan().world_size == 2
    with pytest.raises(Refusal, match=r"train\.lr"):
        Job("quickstart", overrides={"train.lr": -1})
    with pytest.raises(Refusal, match="not a run folder"):
        Run("nowhere")


def test_sets_and_arrays_are_lists_and_other_objects_are_refused():
    spec = Job("quickstart", None, {"lora.targets": {"v_proj", "q_proj"}, "train.betas": np.array([0.5, 0.25])}).spec
    assert (spec.lora.targets, spec.train.betas) == (("q_proj", "v_proj"), (0.5, 0.25))
    assert Job("quickstart", overrides=None).spec == Job("quickstart").spec
    with pytest.raises(Refusal, match="none of those"):
        Job("quickstart", overrides={"model.eos_token": object()})
    with pytest.raises(Refusal, match="Keys go in overrides"):
        Job("quickstart", {"train.steps": 5})


def test_job_inside_a_hydra_application():
    Path("app.py").write_text(
        "import hydra, launcher\n"
        "@hydra.main(version_base=None)\n"
        "def main(config):\n"
        "    print(launcher.Job('quickstart', overrides={'train': dict(config)}).spec.train.lr)\n"
        "main()\n"
    )
    assert re.findall(r"(?m)^0\.\d$", execute(sys.executable, "app.py", "-m", "+lr=0.1,0.2").out) == ["0.1", "0.2"]


@slow
@pytest.mark.parametrize(
    ("trained", "hardware", "strategy"),
    [("fsdp", "cpu", "single"), ("ddp", "2cpu", "zero3"), ("zero3", "2cpu", "fsdp"), ("single", "2cpu", "zero2")],
)
def test_evaluate_on_other_data_and_another_layout(trained, hardware, strategy, real_run, world):
    rows = tiny.rows(5, seed=7)
    tiny.write_jsonl(Path("other.jsonl"), rows)
    run = Run(real_run(trained))
    batch = reference.padded(AutoTokenizer.from_pretrained(world.model), rows)
    with torch.no_grad():
        stock = reference.load(run.path / "model")(**batch)
    targets = batch["labels"][:, 1:]
    is_right = (stock.logits[:, :-1].argmax(dim=-1) == targets)[targets != -100]
    wanted = {"eval_loss": stock.loss.item(), "eval_token_accuracy": is_right.float().mean().item()}
    changes = {"eval.path": "other.jsonl", "strategy": strategy, "hardware.cache_dir": "cache"}
    assert run.evaluate(hardware, changes) == pytest.approx(wanted, abs=1e-4)


@slow
def test_evaluate_an_earlier_checkpoint_and_the_untuned_model(real_run):
    run = Run(real_run("single"))

    def times():
        return {path: path.stat().st_mtime for path in run.path.rglob("*") if path.name != "evaluation.json"}

    files, lines = times(), run.metrics()
    assert run.evaluate(checkpoint=3)["eval_loss"] == pytest.approx(lines[2]["eval_loss"], abs=1e-6)
    assert run.evaluate(tuned=False)["eval_loss"] == pytest.approx(lines[0]["eval_loss_before"], abs=1e-6)
    assert times() == files
    assert json.loads((run.path / "evaluation.json").read_text())[0]["step"] == 3
    with pytest.raises(Refusal, match=r"lora\.r cannot change"):
        run.evaluate(overrides={"lora.r": 2})


@slow
def test_a_failure_is_raised_with_its_run(faulty):
    with pytest.raises(RunFailed, match="the task broke") as failure:
        Job(hardware="cpu", overrides=[*faulty, "task.args.fault=error"]).train()
    assert Run(failure.value.path).status().state == "failed"


WATCHER = """
import os, sys
sys.path.insert(0, {support!r})
from faulty_task import Faulty

class Watcher(Faulty):
    def {hook}(self, metrics):
        print(metrics["step"], "eval_loss" in metrics, file=open(f"seen-{{os.environ['RANK']}}", "a"))
        if metrics["step"] == 4 and os.environ["RANK"] == "1":
            return "good enough"
"""


@slow
@pytest.mark.parametrize(
    ("hook", "seen"), [("on_step", "1 False 2 False 3 False 4 False"), ("on_evaluation", "2 True 4 True")]
)
def test_a_task_watches_and_one_rank_ends_the_run(hook, seen, faulty):
    Path("watcher.py").write_text(WATCHER.format(support=str(ROOT / "tests/support"), hook=hook))
    changes = [*faulty[1:], "task.target=watcher.py:Watcher", "strategy=fsdp", "eval.every=2steps"]
    run = Job(hardware="2cpu", overrides=changes).train()
    assert Path("seen-0").read_text().split() == Path("seen-1").read_text().split() == seen.split()
    assert (run.status().state, len(run.metrics())) == ("finished", 4)
    assert "after step 4: good enough" in (run.path / "events.jsonl").read_text()
    assert (run.path / "model/model.safetensors").is_file()
    assert run.evaluate()["eval_loss"] == pytest.approx(run.metrics()[-1]["eval_loss"], abs=1e-6)
    assert len(metrics(run.resume().path)) == 4
    assert len(run.resume(overrides={"train.steps": 7}).metrics()) == 7
