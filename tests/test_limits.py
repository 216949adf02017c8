"""Files that are broken, hostile or very large get a message within seconds, and never a traceback."""

import json
import re
import resource
import shutil
import sys
from pathlib import Path

import pytest

from launcher import limits
from launcher.check import tiny
from launcher.data.order import Order
from launcher.run import journal
from launcher.spec.schema import Train

from support.commands import LAUNCH, call, execute, launch, plan, refused

CAP = 2 * 2**30


def capped():
    """CPU time rather than the clock, which a busy machine stretches."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def tenfold():
    levels = "".join(f'    v{level}: "{f"${{task.args.v{level - 1}}}" * 10}"\n' for level in range(1, 10))
    return f"task:\n  args:\n    v0: laugh\n{levels}"


@pytest.mark.parametrize(
    ("recipe", "told"),
    [
        ("task:\n  args:\n    x: " + "[" * 150 + "]" * 150, "nested more than 24 deep"),
        ("task:\n  args:\n    x: " + "{a: " * 150 + "1" + "}" * 150, "nested more than 24 deep"),
        (f"task:\n  args:\n    a: &a {'x' * 200_000}\n    b: [{'*a,' * 9000}]", "more than 1,048,576 characters"),
        (tenfold(), "the settings take more than 3 seconds to expand"),
        ("defaults: [quickstart]\ntrain:\n  epochs: 1000000000", "train.epochs is at most 1,000,000"),
    ],
    ids=["lists", "mappings", "aliases", "interpolations", "epochs"],
)
def test_recipe_past_a_limit(recipe, told):
    Path("r.yaml").write_text(recipe)
    assert told in launch("recipe=r.yaml", expect=2, preexec_fn=capped).err


def test_deep_value_on_the_command_line(faulty):
    for depth in (150, 50_000):
        assert "nested more than 24 deep" in refused("plan", *faulty, f"task.args.x={'[' * depth}{']' * depth}")


def test_counting_steps_does_not_grow_with_the_epochs(shown, world):
    order = Order([1] * 10, Train(epochs=999_999.5, global_batch_size=4, shuffle=False))
    assert (order.total_steps, list(order.step(2_999_997))) == (2_999_999, [8, 9])
    assert "Give train.steps" in refused("data", *world.basics, "train.epochs=1000000", "train.global_batch_tokens=99")


LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "told"),
    [
        ("{{ 1 / (messages | length - 1) }}", "fails even on one question and its answer: ZeroDivisionError"),
        (
            "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
            "fails even on one question and its answer: RecursionError",
        ),
        (LOOPS.replace("BODY", ""), "takes more than 1 seconds"),
        (LOOPS.replace("BODY", "{{ b | string * 99999 }}"), "takes more than"),
        ("{{ 9 ** (9 ** 9) }}", "takes more than 1 seconds"),
        ("{{ 'word ' * 9999999 }}", "takes more than 4,194,304 characters"),
    ],
)
def test_template_that_breaks_or_never_ends(template, told, world, monkeypatch):
    monkeypatch.setattr(limits, "SECONDS", 1)
    assert f"the chat template {told}" in refused("data", *world.basics, f"model.chat_template={template}")


def test_endless_template_under_a_memory_cap(world):
    template = "model.chat_template=" + LOOPS.replace("BODY", "{{ b | string * 99999 }}")
    told = launch(
        "data",
        *world.basics,
        template,
        expect=2,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
    )
    assert "the chat template takes more than 512 MiB of memory" in told.err


def long_run(faulty, name, steps):
    call("plan", *faulty, "hardware=cpu", f"train.steps={steps}", "--out", name)
    line = '{"step": %d, "loss": %f, "grad_norm": 1.5, "lr": 0.0002, "tokens": 9, "seconds": 0.5, "skipped": %s}\n'
    with Path(name, "metrics.jsonl").open("w") as file:
        file.write((line % (1, 9, "false")).replace("}", ', "eval_loss": 2.5, "eval_loss_before": 3.5}'))
        file.writelines(line % (step, 1 / step, json.dumps(step % 1000 == 0)) for step in range(2, steps + 1))
    return Path(name)


@pytest.mark.parametrize("steps", [1, 7201, 9000])
def test_report_of_a_constant_learning_rate(steps, faulty):
    call("report", long_run(faulty, "run", steps))
    chart = re.search(r'aria-label="Learning rate.*?</svg>', Path("run/report.html").read_text(), re.S)[0]
    labels = [float(label) for label in re.findall(r'"end">([^<]+)', chart)]
    assert labels == sorted(set(labels))
    assert labels[0] < 0.0002 < labels[-1]


@pytest.mark.slow
@pytest.mark.sweep
def test_a_million_steps(faulty, monkeypatch):
    run = long_run(faulty, "run", 1_000_000)
    parsed, parse = [], journal._parsed
    monkeypatch.setattr(journal, "_parsed", lambda text: parsed.append(text) or parse(text))
    status = json.loads(call("status", run, "--json").out)
    assert [status[key] for key in ("step", "eval_step", "eval_loss", "skipped_steps")] == [1_000_000, 1, 2.5, 1000]
    assert "1000000/1000000" in call("runs", ".").out
    journal.cut_after_step(run / "metrics.jsonl", 999_990)
    assert len(parsed) < 100
    assert next(journal.newest_first(run / "metrics.jsonl"))["step"] == 999_990
    peak = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); print(resource.getrusage(-1)[2])"
    )
    assert int(execute(sys.executable, "-c", peak, LAUNCH, "report", run).out.split()[-1]) * 1024 < 500e6


@pytest.mark.parametrize("block", [1, 7, 64, 2**18])
def test_reading_backwards_equals_reading_forwards(block, monkeypatch):
    monkeypatch.setattr(journal, "_BLOCK", block)
    lines = [{"step": step, "pad": "é" * (step * 7 % 40)} for step in range(1, 30)]
    path = tiny.write_jsonl(Path("lines"), lines)
    path.write_text(path.read_text() + '{"step": 30, "pa')
    assert list(journal.newest_first(path)) == lines[::-1]
    for step in (29, 11, 0):
        journal.cut_after_step(path, step)
        assert [json.loads(line) for line in path.read_text().splitlines()] == lines[:step]


@pytest.mark.parametrize("purged", ["*", "ids", "summary.json"])
def test_purged_token_cache_is_made_again(purged, world):
    arguments = ["data", *world.basics, "hardware.cache_dir=cache", "--json"]
    before = call(*arguments).out
    for file in Path("cache/tokens").glob(f"*/{purged}"):
        file.unlink()
    assert call(*arguments).out == before


def test_glob_in_a_folder_with_brackets(world, monkeypatch):
    Path("g[1]").mkdir()
    shutil.copy(world.folder / "train.jsonl", "g[1]")
    expected = call("data", *world.basics, "--json").out
    assert call("data", *world.basics, "data.path=g[1]/*.jsonl", "--json").out == expected
    monkeypatch.chdir("g[1]")
    assert call("data", *world.basics, "data.path=[st]*.jsonl", "--json").out == expected


def test_escape_characters_never_reach_the_terminal(world, faulty):
    name = "a\x1b]0;title\x07\x9b2J"
    tiny.write_jsonl(Path("chat.jsonl"), [{"messages": [{"role": name, "content": "hello"}]}])
    shown = refused("data", *world.basics, "data.path=chat.jsonl")
    shown += call("plan", *faulty, "--out", f"runs/{name}").out + call("runs").out + call("status", name).out
    assert shown.count(r"a\x1b]0;title\x07\x9b2") >= 4
    assert not re.search("[\x1b\x07\x9b]", shown)


@pytest.mark.parametrize(
    "setting",
    [
        "setup=export WANDB_API_KEY=0123abcd0123abcd",
        "setup=[module load cuda, wandb login --relogin 0123abcd0123abcd]",
        "setup=MLFLOW_TRACKING_PASSWORD='0123abcd' python x.py",
        "setup=hf auth login --token 0123abcd",
        "setup=export WANDB_API_KEY=${WANDB_API_KEY:-0123abcd0123abcd}",
        "setup=echo 0123abcd | wandb login",
        "setup=docker login -u me -p 0123abcd",
        "container=apptainer exec --env A=1,WANDB_API_KEY=0123abcd image.sif",
        "directives=--export=AWS_SECRET_ACCESS_KEY=0123abcd",
    ],
)
def test_secret_in_a_job_script_is_refused(setting, faulty):
    told = refused("plan", *faulty, f"hardware.slurm.{setting}", "--out", "run")
    assert "holds a token or password" in told
    assert "0123abcd" not in told
    assert not Path("run").exists()


def test_lines_that_only_name_a_secret_are_kept(faulty):
    lines = ['export WANDB_API_KEY="$(cat ~/.key)"', "wandb login $KEY", "wandb login --verify > log"]
    lines += ["export CACHE_KEY=v2 HF_TOKEN=${HF_TOKEN:-}", "echo $KEY | docker login --password-stdin"]
    lines += ["export TOKENIZERS_PARALLELISM=false HF_HUB_DISABLE_IMPLICIT_TOKEN=1 HF_TOKEN_PATH=/keys/hf"]
    assert plan(*faulty, f"hardware.slurm.setup=[{', '.join(lines)}]")["spec"]["hardware"]["slurm"]["setup"] == lines
