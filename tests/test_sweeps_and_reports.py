"""Looking at runs: sweeps, the report, trackers and completion."""

import json
import os
import re
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from launcher.spec.dump import value_text
from launcher.spec.keys import all_keys
from launcher.spec.sweep import expand

from support.commands import LAUNCH, call, curve, execute, launch, metrics, read_json, refused

NAME = "<img src=x onerror=alert(1)> & co"


def test_sweep_syntax():
    runs = expand(
        [
            "recipe=a",
            "train.lr=1e-4,2e-4",
            "lora.targets=[q,v],[k]",
            "train.seed=range(2)",
            "data.split=train[:20%]",
            "data.path=a\\,b",
        ]
    )
    assert len(runs) == 8
    assert runs[1] == (
        "train.lr=1e-4 lora.targets=[q,v] train.seed=1",
        ["recipe=a", "train.lr=1e-4", "lora.targets=[q,v]", "train.seed=1", "data.split=train[:20%]", "data.path=a,b"],
    )
    assert "more than 256" in refused("-m", "recipe=quickstart", "train.seed=range(1000000000)")
    assert "not a list of values" in refused("-m", "recipe=quickstart", "train.lr=interval(0,1)")


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("model.chat_template", None, "null"),
        ("lora.dora", True, "true"),
        ("lora.targets", ("q_proj", "v_proj"), "q_proj,v_proj"),
        ("lora.also_train", (), "[]"),
        ("train.lr", 1e-5, "1e-05"),
    ],
)
def test_values_are_shown_as_they_can_be_typed(key, value, text):
    assert value_text(value) == text
    assert all_keys()[key].read(text, "a test") == value


def test_every_plan_of_a_sweep_is_checked_before_any_run_starts(faulty):
    message = refused("-m", *faulty, "hardware=2cpu", "strategy=ddp,hsdp", "output_dir=sweep")
    assert "with strategy=hsdp" in message
    assert not Path("sweep").exists()


@pytest.fixture(scope="module")
def sweep(once, faulty):
    """Two runs with TensorBoard, and with a stand-in for a tracker whose service breaks."""

    def make(folder):
        (folder / "wandb").mkdir()
        (folder / "wandb/__init__.py").write_text(
            "def init(**options):\n    raise ConnectionError('the service is down')\n"
        )
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]),
            "PMI_SIZE": "4",  # as under srun, where accelerate would wait for three more processes
        }
        arguments = [
            *faulty,
            "hardware=cpu",
            "train.lr=0.01,0.1",
            "trackers=[tensorboard,wandb]",
            f"output_dir={folder / 'sweep'}",
        ]
        (folder / "output.txt").write_text(launch("-m", *arguments, env=environment).out)

    return once("sweep", make)


@pytest.mark.slow
def test_sweep_runs_in_turn_and_ends_with_a_table(sweep):
    output = (sweep / "output.txt").read_text()
    for index, rate in enumerate((0.01, 0.1)):
        lines = metrics(sweep / f"sweep/{index}")
        assert lines[0]["lr"] == rate
        assert re.search(
            rf"{index}: train.lr={rate} +[\d-]+ [\d:]+ +finished +6/6 "
            rf"+{lines[-1]['loss']:.4f} +{lines[-1]['eval_loss']:.4f}",
            output,
        )
    assert call("runs", sweep / "sweep").out.count("finished") == 2
    assert json.loads(call("status", sweep / "sweep/0", "--json").out)["step"] == 6


@pytest.mark.slow
def test_tensorboard_gets_every_step_and_a_broken_tracker_ends_nothing(sweep):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = EventAccumulator(str(sweep / "sweep/0/tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx(curve(sweep / "sweep/0", "loss"))
    assert (
        "The wandb tracker failed, and training goes on without it: the service is down"
        in (sweep / "output.txt").read_text()
    )


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_report_overlays_runs_and_keeps_text_as_text(sweep, faulty):
    call("plan", *faulty, "hardware=2cpu", f"task.args.fault={NAME}", "--out", NAME)
    call("report", sweep / "sweep", NAME, "--out", "page.html")
    page = Page("page.html")
    assert not [
        tag for tag, attributes in page.tags if tag in ("img", "script", "link") or {"src", "href"} & attributes.keys()
    ]
    reason = read_json(sweep / "sweep/0/plan.json")["reasons"]["strategy"]
    for text in (
        NAME,
        "Loss",
        "Evaluation loss",
        "Learning rate",
        "Gradient norm",
        "Tokens a second",
        "train.lr=0.1",
        "predicted",
        reason,
    ):
        assert text in page.text
    lines = [attributes["points"] for tag, attributes in page.tags if tag == "polyline"]
    assert len(lines) == 10
    heights, losses = [float(point.split(",")[1]) for point in lines[0].split()], curve(sweep / "sweep/0", "loss")
    assert sorted(range(6), key=heights.__getitem__) == sorted(range(6), key=losses.__getitem__, reverse=True)


@pytest.mark.parametrize(
    ("line", "replaced", "expected"),
    [
        ("launch rep", "rep", ["report "]),
        ("launch recipe=qu", "qu", ["quickstart "]),
        ("launch plan recipe=quickstart train.st", "train.st", ["train.steps="]),
        ("launch strategy=zero", "zero", ["zero1 ", "zero2 ", "zero3 "]),
        ("launch lora.dora=", "", ["false ", "true "]),
        ("launch doctor ", "", []),
    ],
)
def test_completion(line, replaced, expected, monkeypatch):
    monkeypatch.setenv("COMP_LINE", line)
    assert call("completion", "--words", "launch", replaced, "before").out.splitlines() == expected


def test_bash_takes_the_completion_script():
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    registered = execute("bash", "-c", f'eval "$({LAUNCH} completion bash)"; complete -p launch', env=environment).out
    assert "-C 'launch completion --words' launch" in registered
