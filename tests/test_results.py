"""A result is what was trained, whatever has since become of the files that the run read."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.files import filling_folder
from launcher.plan.rehearsal import stage
from launcher.run.folder import RunFolder

from support.cards import loaded
from support.commands import LAUNCH, ROOT, call, curve, execute, launch, metrics, plan, refused, write_only
from support.releases import SECOND_RELEASE

pytestmark = pytest.mark.slow

TEMPLATE = "{% for m in messages %}{{ m.content }}|{% endfor %}"


@pytest.fixture(scope="module")
def trained(once, world):
    """A LoRA run whose template was edited between its launch and its end, and whose base has since been moved."""

    def make(folder):
        base = shutil.copytree(world.model, folder / "base")
        (template := folder / "t.jinja").write_text(TEMPLATE)
        settings = [f"model.name={base}", f"model.chat_template={template}", "hardware=cpu", "train.steps=2"]
        write_only(*world.basics, *settings, f"output_dir={folder / 'run'}")
        template.write_text("edited " + TEMPLATE)
        run_together([folder / "run"])
        call("export", folder / "run", "--out", folder / "expected")
        template.unlink()
        base.rename(folder / "moved")

    return once("trained-then-moved", make)


@pytest.fixture
def run(trained):
    """A copy of it, with a copy of the base in ./base."""
    shutil.copytree(trained / "moved", "base")
    return Path(shutil.copytree(trained / "run", "run")).absolute()


def assert_exported(folder, trained):
    assert {path.name for path in Path(folder).iterdir()} == {path.name for path in (trained / "expected").iterdir()}
    assert Path(folder, "model.safetensors").read_bytes() == (trained / "expected/model.safetensors").read_bytes()


def test_results_keep_the_template_tokenizer_and_config_that_were_trained(run, trained):
    for name, key, value in (("config.json", "rms_norm_eps", 0.5), ("tokenizer_config.json", "eos_token", "<pad>")):
        Path("base", name).write_text(json.dumps(json.loads(Path("base", name).read_text()) | {key: value}))
    call("export", run, "model.name=base", "--out", "out")
    for folder in (run / "model", "out"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.chat_template, tokenizer.eos_token) == (TEMPLATE, "</s>")
    assert AutoConfig.from_pretrained("out").rms_norm_eps == tiny.config().rms_norm_eps
    shutil.copy(trained / "moved/tokenizer_config.json", "base")
    assert "the config.json of model.name has changed" in refused("resume", run, "model.name=base", "train.steps=3")


def test_the_same_weights_in_another_place_are_the_same_model(run, trained):
    assert "add model.name=ITS_NEW_PLACE" in refused("export", run)
    assert "have changed since these adapters" in refused(
        "export", run, f"model.name={tiny.save_model(Path('other'), seed=1)}"
    )
    assert "would change the result" in refused("resume", run, "model.name=other")
    assert call("sample", run, "red", "model.name=base", "--max-tokens", 3).out
    assert "same weights are now at" in call("resume", run, "model.name=base").out
    call("export", run)
    assert_exported(run / "exports/step-2", trained)
    assert AutoPeftModelForCausalLM.from_pretrained(run / "model").name_or_path == "./base"
    assert loaded(run / "model")[0].name_or_path == str(Path("base").absolute())


def test_a_run_that_has_gone_on_offers_no_stale_result(run, world):
    before = (run / "model/adapter_model.safetensors").read_bytes()
    write_only("resume", run, "model.name=base", "train.steps=9")
    stopping = (
        "from launcher.check import batch; from launcher.run.folder import RunFolder as F; begin = F.begin_attempt\n"
    )
    stopping += "F.begin_attempt = lambda self: (begin(self), self.request_stop()); batch._work('0', 'run')"
    execute(sys.executable, "-c", stopping)
    assert (len(metrics(run)), (run / "model").exists()) == (3, False)
    assert (run / "model-step-2/adapter_model.safetensors").read_bytes() == before
    starting = [*world.basics, "hardware=cpu", f"model.adapter={run}"]
    assert f"before it went on is {run / 'model-step-2'}" in refused("plan", *starting)

    (run / "model-step-2").rename(run / "model")  # as the released version left it
    assert "result of step 2, and that run has since gone on to step 3" in plan(*starting)["warnings"][-1]
    write_only("resume", run)
    run_together([run])
    assert [path.name for path in run.glob("model*")] == ["model"]
    assert (run / "model/adapter_model.safetensors").read_bytes() != before


def test_task_in_a_package_resumes_on_the_code_that_it_began_with():
    Path("mine").mkdir()
    Path("mine/__init__.py").touch()
    Path("mine/scale.py").write_text("SCALE = 1\n")
    shutil.copy(ROOT / "tests/support/faulty_task.py", "mine/base.py")
    Path("mine/task.py").write_text(
        "from .base import Faulty\nfrom mine.scale import SCALE\n\n\nclass Mine(Faulty):\n"
        "    def loss(self, model, batch):\n        return SCALE * super().loss(model, batch)\n"
    )
    launch("task.target=mine.task:Mine", "train.steps=2", "hardware=cpu", "output_dir=run")
    Path("mine/scale.py").write_text("SCALE = 1000\n")
    assert "mine/scale.py has changed or gone, so the copy in" in launch("resume", "run", "train.steps=3").out
    assert metrics("run")[2]["loss"] < 10 * metrics("run")[1]["loss"]
    assert Path("run/task/mine/scale.py").read_text() == "SCALE = 1\n"


def test_a_rehearsal_reports_to_no_tracker(faulty, tmp_path):
    call("plan", *faulty, "trackers=tensorboard", "--out", "run")
    small, notes = stage(RunFolder(Path("run")).plan(), tmp_path, {}, [])
    assert (small.trackers, notes[-1]) == ((), "Nothing is sent to tensorboard.")


def test_export_through_a_link_keeps_the_link(run, trained):
    Path("disk").mkdir()
    Path("link").symlink_to("disk")
    call("export", run, "model.name=base", "--out", "link")
    assert Path("link").is_symlink()
    assert_exported("disk", trained)
    assert "exists already" in refused("export", run, "model.name=base", "--out", "link")


def test_of_two_exports_to_one_folder_one_is_refused(run):
    with filling_folder(Path("out"), "config.json") as first:
        (first / "config.json").write_text("first")
        assert "another export is writing" in refused("export", run, "model.name=base", "--out", "out")
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [("config.json", "first")]


MOUNTS = """
mkdir small roomy; mount -t tmpfs -o size=40k none small; mount -t tmpfs none roomy
mount --bind run run; mount -o remount,bind,ro run
"$1" export run model.name=base --out small/out 2>full.txt; ls -A small >>full.txt
"$1" export run model.name=base --out roomy && cp -r roomy copied
"$1" resume run model.name=base 2>resume.txt; "$1" report run 2>report.txt; "$1" status run >status.txt
"""


def test_mount_point_full_disk_and_read_only_run_folder(run, trained):
    unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    if subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", "base"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("cannot mount a small file system here")
    execute(*unshare, "bash", "-c", MOUNTS, "-", LAUNCH)
    assert_exported("copied", trained)
    told = {name: Path(f"{name}.txt").read_text() for name in ("full", "resume", "report", "status")}
    assert not [text for text in told.values() if "Traceback" in text]
    assert "No space left on device" in told["full"]
    assert told["full"].endswith("with --out.\n"), "and nothing is left on that disk"
    assert "Read-only file system" in told["resume"]
    assert "Read-only file system" in told["report"]
    assert "finished" in told["status"]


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
