"""`launch eval --rows`, and the rows of a step whose loss spiked."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from launcher.check import reference, tiny

from support.commands import call, refused
from support.models import on, train_all

pytestmark = pytest.mark.slow

PLANTED = (57, 101)
ROWS = [{"prompt": f"q{at}", "response": "ZQ#~" if at + 1 in PLANTED else "tea" * (1 + at % 2)} for at in range(120)]


@pytest.fixture(scope="module")
def run(once, world):
    def make(folder):
        data = tiny.write_jsonl(folder / "rows.jsonl", ROWS)
        settings = ["method=full", "train.lr=0.01", "train.global_batch_size=2", "train.shuffle=false", "eval.size=4"]
        train_all(folder, {"run": [*world.basics, f"data.path={data}", *settings, *on("single")]})

    return once("row_losses", make) / "run"


def test_each_rows_loss_is_stock_transformers_and_the_wrong_ones_are_on_top(run, world):
    assert f"line {PLANTED[0]}" in call("eval", run, "--rows", "found.jsonl", *on("fsdp")).out
    lines = [json.loads(line) for line in Path("found.jsonl").read_text().splitlines()]
    assert sorted(line["row"] for line in lines) == list(range(1, 121)) and {line["row"] for line in lines[:2]} == set(
        PLANTED
    )
    assert [line["split"] for line in lines].count("eval") == 4 and lines[0]["file"] == str(run.parent / "rows.jsonl")
    model, tokenizer = reference.load(run / "model"), AutoTokenizer.from_pretrained(world.model)
    with torch.no_grad():
        expected = [model(**reference.padded(tokenizer, [ROWS[line["row"] - 1]])).loss.item() for line in lines]
    assert [line["loss"] for line in lines] == pytest.approx(expected, abs=1e-4)

    call("report", run, "--out", "report.html")
    spikes = [json.loads(line) for line in (run / "spikes.jsonl").read_text().splitlines()]
    assert any(f"{run.parent}/rows.jsonl, line {PLANTED[1]}" in each["rows"] for each in spikes)
    assert "ZQ#~" in (page := Path("report.html").read_text()) and f"line {PLANTED[1]}" in page


def test_data_is_never_overwritten(run):
    assert "--rows names the file to write" in refused("eval", run, "--rows", run.parent / "rows.jsonl")
