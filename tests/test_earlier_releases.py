"""What the released commits wrote, and what their docs show, with today's code."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from launcher import migration
from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.run.folder import RunFolder
from launcher.spec.compose import compose

from support.commands import call, curve, execute, launch, metrics, plan, read_json, write_only
from support.data_files import lines, save
from support.releases import RELEASE, SECOND_RELEASE
from support.sweep import in_sweep

pytestmark = pytest.mark.slow
both_releases = pytest.mark.parametrize("released", [RELEASE, SECOND_RELEASE], indirect=True)


@pytest.mark.sweep
def test_a_run_of_the_first_release_goes_on_where_its_data_now_reads_differently(world, released):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    for name, marks in (("differs", {"weight": 0}), ("refused", {"weight": "low"})):
        tiny.write_jsonl(Path(f"{name}.jsonl"), [{"messages": [turns[0], turns[1] | marks, *turns], "id": 1}] * 4)
    settings = [
        world.basics[0],
        "hardware=cpu",
        "hardware.cache_dir=cache",
        "model.chat_template=plain",
        "train.steps=1",
    ]
    commands = [
        [sys.executable, "-m", "launcher", *settings, f"data.path={name}.jsonl", f"output_dir={name}"]
        for name in ("differs", "refused")
    ]
    for process in [subprocess.Popen(command, env=released, stdout=subprocess.DEVNULL) for command in commands]:
        assert process.wait() == 0

    shutil.copytree("differs", "unchanged")
    told = " ".join(write_only("resume", "unchanged", "train.steps=2").out.split())
    assert "Going on with the tokens that the run began with" in told
    assert "16 tokens were trained, and now 8 are; example 1 is the first that trains other tokens" in told
    assert "--allow-changes" in told
    assert "Going on although" in write_only("resume", "differs", "train.steps=2", "--allow-changes").out
    assert "Going on with the tokens that the run began with" in write_only("resume", "refused", "train.steps=2").out
    run_together([Path("differs"), Path("refused")])
    assert [metrics(Path(name))[-1]["step"] for name in ("differs", "refused")] == [2, 2]


@pytest.mark.sweep
def test_experts_that_the_first_release_left_unquantised_stay_so(world, released):
    tiny.save_model(Path("base"), "mixtral")
    settings = [*world.arguments, "model.name=base", "method=qlora", "hardware=cpu", "hardware.cache_dir=cache"]
    execute(sys.executable, "-m", "launcher", *settings, "output_dir=run", env=released)
    call("export", "run", "--out", "exported")
    exported, base = (load_file(f"{each}/model.safetensors") for each in ("exported", "base"))
    assert {torch.equal(exported[name], base[name]) for name in base if ".experts." in name} == {True}
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("step-6", "model", "status.json"))
    write_only("resume", "resumed")
    run_together([Path("resumed")])
    assert curve(Path("resumed")) == pytest.approx(curve(Path("run")), abs=1e-6)


def test_run_folder_of_the_first_release_opens_whole(world, released):
    """That commit's own code writes the run. Today's resumes it, exports it and runs its torchrun.sh."""
    Path("t.jinja").write_text("{{ bos_token }}{{ messages[0].content }}\n{{ messages[1].content if messages[1] }}")
    settings = [*world.arguments, "hardware=cpu", "hardware.cache_dir=cache", "model.chat_template=t.jinja"]
    execute(sys.executable, "-m", "launcher", *settings, "output_dir=run", env=released)
    assert not Path("run/inputs").exists(), "today's code would have made it"
    model, expected = reference.fine_tune(world.model, world.rows, {})
    assert curve(Path("run")) == pytest.approx(curve(expected), abs=1e-4)

    call("export", "run", "--out", "exported")
    merged, found = model.merge_and_unload().state_dict(), load_file("exported/model.safetensors")
    torch.testing.assert_close(found, {name: merged[name] for name in found}, atol=1e-4, rtol=0)
    assert "finished" in call("status", "run").out
    call("report", "run")
    assert plan("recipe=run/recipe.yaml", "hardware=cpu")["spec"]["train"]["lr"] == reference.LR

    shutil.rmtree("run/checkpoints/step-6")
    Path("run/model").rename("model")
    resumed, scripted = (Path(shutil.copytree("run", name)) for name in ("resumed", "scripted"))
    write_only("resume", resumed)
    run_together([resumed])
    assert "Going on from step 3" in execute("bash", scripted / "torchrun.sh").out
    for folder in (resumed, scripted):
        assert curve(folder) == pytest.approx(curve(Path("run")), abs=1e-6)
        adapters = [load_file(each / "model/adapter_model.safetensors") for each in (folder, Path())]
        torch.testing.assert_close(*adapters, atol=1e-6, rtol=0)


@pytest.mark.parametrize("released", [SECOND_RELEASE], indirect=True)
def test_a_run_of_the_second_release_keeps_its_8bit_state_and_exports(world, released):
    settings = [*world.arguments, "method=full", "train.optimizer=adamw_8bit", "model.add_tokens=<tea>", "hardware=cpu"]
    execute(sys.executable, "-m", "launcher", *settings, "hardware.cache_dir=cache", "output_dir=run", env=released)
    assert "no outputs to compare" in " ".join(call("export", "run", "--out", "exported").out.split())
    torch.testing.assert_close(*(load_file(f"{each}/model.safetensors") for each in ("exported", "run/model")))
    assert AutoTokenizer.from_pretrained("exported").convert_tokens_to_ids("<tea>") == 259
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("step-6", "model", "status.json"))
    write_only("resume", "resumed")
    run_together([Path("resumed")])
    assert curve(Path("resumed")) == pytest.approx(curve(Path("run")), abs=1e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("released", [SECOND_RELEASE], indirect=True)
def test_a_released_run_keeps_its_split_its_tokens_and_its_classes(world, released):
    """Today it would hold out other rows, merge two classes, drop a third, and read 1.00 as 1."""
    labels = ["Good", "good", "N/A", "1.00"]
    save("rows.jsonl", lines([{"text": f"Text {n % 5}", "label": labels[n % 4]} for n in range(20)]))
    job = [world.basics[0], "data.path=rows.jsonl", "objective=classify", "eval.size=3", "train.steps=4"]
    job += ["hardware=cpu", "hardware.cache_dir=cache", "checkpoint.every=2steps", "output_dir=run"]
    execute(sys.executable, "-m", "launcher", *job, env=released)
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("step-4", "model", "status.json"))
    assert "the tokens that the run began with" in " ".join(write_only("resume", "resumed").out.split())
    run_together([Path("resumed")])
    assert curve(Path("resumed")) == pytest.approx(curve(Path("run")), abs=1e-6)
    assert metrics(Path("resumed"))[-1]["eval_loss"] == pytest.approx(metrics(Path("run"))[-1]["eval_loss"], abs=1e-6)
    assert read_json(Path("resumed/plan.json"))["data"]["classes"] == sorted(labels)


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", Path("released/docs", page).read_text(), re.DOTALL)


@both_releases
def test_their_recipes_compose_and_their_guides_task_plans(released):
    for recipe in [*Path("released/recipes").glob("*.yaml"), *Path("released/examples").rglob("*.yaml")]:
        assert compose([f"recipe={recipe}"]).train.lr > 0
    Path("task.py").write_text(python_blocks("own-task.md")[0])
    planned = plan("task.target=task.py:Regression", "task.args.width=128", "hardware=2cpu", "strategy=fsdp")
    assert (planned["model"]["blocks"], planned["warnings"]) == (4, [])


@pytest.mark.parametrize("released", [in_sweep(RELEASE), SECOND_RELEASE], indirect=True)
def test_a_task_that_they_began_goes_on_to_the_same_losses(released):
    job = ["recipe=released/examples/prefix_captioning", "hardware=cpu", "train.steps=4", "checkpoint.every=2steps"]
    execute(sys.executable, "-m", "launcher", *job, "output_dir=run", env=released)
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("step-4", "model", "status.json"))
    assert "Going on from step 2" in launch("resume", "resumed").out
    assert curve(Path("resumed")) == pytest.approx(curve(Path("run")), abs=1e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("released", [SECOND_RELEASE], indirect=True)
def test_the_script_of_their_python_page_runs(world, released):
    Path("recipes").mkdir()
    recipe = {"model": {"name": str(world.model)}, "data": {"path": str(world.folder / "train.jsonl")}}
    Path("recipes/quickstart.yaml").write_text(json.dumps(recipe | {"eval": {"size": 2}}))
    Path("script.py").write_text(python_blocks("python.md")[0])
    execute(sys.executable, "script.py")
    (run,) = Path("runs").iterdir()
    assert len(metrics(run)) == 20
    assert (run / "exports/step-20/model.safetensors").is_file()


def test_a_plan_gets_its_templates_text_and_loses_a_beta_that_had_no_effect(world):
    call("plan", *world.basics, "hardware=cpu", "--out", "run")
    template = Path("old.jinja").absolute()
    template.write_text("{{ messages[0].content }}")
    stored = read_json("run/plan.json")
    stored["spec"]["model"]["chat_template"], stored["spec"]["dpo"]["beta"] = str(template), 0.5
    Path("run/plan.json").write_text(json.dumps(stored))
    spec = compose([], base=RunFolder(Path("run")).plan().spec)
    assert (spec.model.chat_template, spec.dpo.beta) == ("{{ messages[0].content }}", 0.1)


def test_only_the_first_releases_accelerate_file_may_lack_the_later_settings():
    planned = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "NO_WRAP", "parallelism_config_dp_shard_size": 2}
    for stored, agrees in (({}, True), ({"context_size": 1}, False)):
        Path("plan.json").write_text(json.dumps(stored))
        found = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
        migration.accelerate_settings(Path("plan.json"), found, planned)
        assert (found == planned) is agrees
