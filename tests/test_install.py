"""Installed outside the checkout, and the quickstart on its real model."""

import os
import pty
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet
from peft import AutoPeftModelForCausalLM

from launcher.version import exact_version

from support.commands import LAUNCH, ROOT, execute, metrics

pytestmark = pytest.mark.slow

SHORT = [
    "train.steps=2",
    "train.global_batch_size=2",
    "eval.size=2",
    "hardware=cpu",
    "hardware.cache_dir=cache",
    "output_dir=run",
]


@pytest.fixture(autouse=True)
def no_other_copy(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def instructions(kind):
    return re.findall(rf"(?m)^{kind} (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", " "))


def copied_into_the_image():
    return [name for words in instructions("COPY") for name in words.split()[:-1]]


def test_the_dockerfile_as_far_as_it_goes_without_building_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert re.match(r"python:([\d.]+)-", *instructions("FROM"))[1] in SpecifierSet(project["requires-python"])
    assert {f"!{name}" for name in copied_into_the_image()} <= set((ROOT / ".dockerignore").read_text().split())
    script = "\n".join(["export TORCH=auto", *instructions("RUN")])
    execute(Path(sys.executable).with_name("shellcheck"), "--shell=sh", "-", input=script)
    assert set(re.search(r"'\.\[(.*)\]'", script)[1].split(",")) <= project["optional-dependencies"].keys()
    bare = [sys.executable, "-S", "-m", "launcher.hardware.torch_builds", "cu126"]  # before anything is installed
    assert execute(*bare, env={"PYTHONPATH": str(ROOT / "src")}).out.startswith("torch==")


def install(route, tmp_path):
    """From the files that the Dockerfile copies, into a venv of its own, which borrows only the dependencies."""
    source, pip = tmp_path / "source", [sys.executable, "-m", "pip"]
    source.mkdir()
    for name in copied_into_the_image():
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, source)
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    if route == "wheel":
        execute(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        package = next(tmp_path.glob("*.whl"))
    else:
        execute(
            "bash",
            "-c",
            "git init -q && git add . && git -c user.name=t -c user.email=t@localhost commit -qm t",
            cwd=source,
        )
        package = f"git+file://{source}"
    execute(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = Path("venv/bin/python").absolute()
    site = Path(execute(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").out.strip())
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    execute(python, "-m", "pip", "install", *offline, "--ignore-installed", package)
    shutil.rmtree(source)
    assert str(site) in execute(python, "-c", "import launcher; print(launcher.__file__)").out
    version = execute(python, "-c", "from launcher.version import exact_version; print(exact_version())").out
    assert version.strip() == exact_version(), "or pods would refuse the image"
    return python.with_name("launch")


def test_quickstart_from_a_wheel(smollm, tmp_path):
    assert "gemm_4bit" not in execute(install("wheel", tmp_path), "recipe=quickstart", "method=qlora", *SHORT).text
    first, last = metrics("run")
    assert last["eval_loss"] < first["eval_loss_before"]
    loaded = AutoPeftModelForCausalLM.from_pretrained("run/model")
    assert loaded.peft_config["default"].base_model_name_or_path == smollm
    assert all(each.abs().sum() > 0 for name, each in loaded.named_parameters() if "lora_B" in name)
    assert len(revision := loaded.peft_config["default"].revision) == 40
    assert revision in Path("run/recipe.yaml").read_text()


@pytest.mark.sweep
def test_forked_recipe_from_a_git_url(world, tmp_path):
    command = install("git", tmp_path)
    execute(command, "fork", "quickstart", "mine")
    recipe = Path("recipes/mine.yaml")
    recipe.write_text(recipe.read_text().replace("HuggingFaceTB/SmolLM2-135M", str(world.model)))
    execute(command, "recipe=mine", *SHORT)
    assert len(metrics("run")) == 2


@pytest.mark.sweep
def test_a_terminal_gets_a_progress_bar(faulty):
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "CI"} | {
        "TERM": "xterm",
        "COLUMNS": "120",
    }
    process = subprocess.Popen(
        [LAUNCH, *faulty, "hardware=cpu", "task.args.pause=0.3"], stdout=theirs, stderr=theirs, env=environment
    )
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output error"):  # noqa: PTH123
        while True:
            shown += terminal.read(4096)
    assert process.wait() == 0
    bars = [line for line in shown.decode().split("\r") if "━" in line and "tokens/s" in line and "left" in line]
    assert len({bar for bar in bars if "3/6" in bar or "4/6" in bar}) >= 2
