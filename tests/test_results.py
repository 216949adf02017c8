"""A result is what was trained, whatever has since become of the files that the run read."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoConfig, AutoTokenizer

from launcher.check import tiny
from launcher.check.batch import run_together
from launcher.files import filling_folder
from launcher.plan.rehearsal import stage
from launcher.run.folder import RunFolder

from support.cards import loaded
from support.commands import LAUNCH, ROOT, call, execute, launch, metrics, plan, refused, write_only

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


@pytest.mark.sweep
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
