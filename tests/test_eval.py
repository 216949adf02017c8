"""Seeing whether a run worked, and ending it early."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.errors import Refusal
from launcher.run.checkpoints import Counters
from launcher.run.schedule import learning_rate
from launcher.run.scoring import scorer
from launcher.spec.schema import Eval, Train
from launcher.train.best import note_evaluation

from support.cards import examples, loaded, token_loss
from support.commands import call, metrics, read_json, refused, write_only
from support.models import on, train_all

ROWS = [
    {"prompt": "red", "response": "tea"},
    {"prompt": "seven of", "response": "a"},
    {"prompt": "x", "response": "no"},
]
NUMBERED = [{"prompt": f"row {number}", "response": "tea " * (1 + number % 2) + "!"} for number in range(12)]


@pytest.fixture(scope="module")
def runs(once, world):
    def make(folder):
        learnt, asked = tiny.write_jsonl(folder / "two.jsonl", ROWS[:2]), tiny.write_jsonl(folder / "three.jsonl", ROWS)
        job = [*world.basics, "method=full", f"data.path={learnt}", "train.lr=0.02", "train.steps=20", *on("single")]
        early = [f"eval.path={world.folder / 'eval.jsonl'}", "eval.every=1steps", "eval.patience=2"]
        numbered = tiny.write_jsonl(folder / "numbered.jsonl", NUMBERED)
        cases = {
            "learnt": [*job, f"eval.path={asked}", "eval.keep_apart=false", "eval.every=5steps"],
            "early": [*job, *early],
            "learning": [*job, *early, f"eval.path={learnt}", "eval.keep_apart=false", "train.steps=8"],
            "worse": [*job, *early, "train.lr=0.5"],
            "held-out": [*job, f"data.path={numbered}", "data.max_length=24", "data.train_on=all", "eval.size=3"],
        }
        train_all(folder, cases)

    return once("eval", make)


@pytest.mark.slow
def test_a_comparison_under_fsdp_has_the_stock_models_answers_and_reaches_the_report(runs, world):
    shutil.copytree(runs / "learnt", "run")
    shown = call("eval", "run", "--compare", "eval.score=exact", "eval.max_tokens=6", *on("fsdp")).out
    tokenizer = AutoTokenizer.from_pretrained(world.model)
    for found, folder in zip(read_json("run/evaluation.json"), (world.model, "run/model"), strict=True):
        model, batch = AutoModelForCausalLM.from_pretrained(folder), reference.padded(tokenizer, ROWS)
        outputs, targets = model(**batch), batch["labels"][:, 1:]
        hits = (outputs.logits[:, :-1].argmax(-1) == targets)[targets >= 0].float().mean()
        assert found["metrics"]["eval_loss"] == pytest.approx(outputs.loss.item(), abs=1e-4)
        assert found["metrics"]["eval_token_accuracy"] == pytest.approx(hits.item())
        for row, each in zip(ROWS, found["answers"], strict=True):
            prompt = tokenizer(row["prompt"] + "\n", return_tensors="pt")
            ids = model.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt["input_ids"].shape[1] :]
            assert (each["answer"], each["expected"]) == (
                tokenizer.decode(ids, skip_special_tokens=True),
                row["response"],
            )
    assert "exact match 0.0% 66.7% +66.7%" in " ".join(shown.split())
    call("report", "run", "--out", "report.html")
    assert "+66.7%" in (page := Path("report.html").read_text())
    assert "Evaluation token accuracy" in page


@pytest.mark.slow
def test_a_model_is_evaluated_as_it_is(runs, world):
    printed = call("eval", *world.basics, f"eval.path={runs / 'three.jsonl'}", "hardware=cpu", "--json").out
    assert json.loads(printed)["eval_loss"] == pytest.approx(metrics(runs / "learnt")[0]["eval_loss_before"], abs=1e-4)


@pytest.mark.slow
def test_patience_ends_the_run_and_the_result_is_the_best(runs, world):
    losses = [line["eval_loss"] for line in metrics(runs / "early")]
    assert len(losses) == losses.index(min(losses)) + 3 < 20
    model, tokenizer = AutoModelForCausalLM.from_pretrained(runs / "early/model"), tiny.tokenizer()
    with torch.no_grad():
        assert model(**reference.padded(tokenizer, world.held_out)).loss.item() == pytest.approx(min(losses), abs=1e-4)


def stock_loss(folder, rows):
    with torch.no_grad():
        return reference.load(folder)(**reference.padded(tiny.tokenizer(), rows)).loss.item()


@pytest.mark.slow
def test_long_rows_of_named_data_are_scored_whole_or_counted(runs):
    shutil.copytree(runs / "held-out", "run")
    rows = [*ROWS[:2], {"prompt": "long " * 9, "response": "tea"}, {"prompt": "red", "response": "tea " * 9}]
    asked = [
        "eval",
        "run",
        f"eval.path={tiny.write_jsonl(Path('test.jsonl'), rows)}",
        "eval.score=exact",
        "eval.max_tokens=4",
    ]
    assert "(4 examples)" in call(*asked).out
    (whole,) = read_json("run/evaluation.json")
    every_token = examples(
        "model.name=run/model", "data.path=test.jsonl", "data.train_on=all", "hardware.cache_dir=cache"
    )
    assert whole["metrics"]["eval_loss"] == pytest.approx(token_loss(loaded("run/model")[0], every_token), abs=1e-4)
    assert len(whole["answers"]) == 4
    shown = " ".join(call(*asked, "data.max_length=30", "data.too_long=cut").out.split())
    assert "(4 examples, 2 of them cut short, 2 answered)" in shown
    assert "(2 examples, 2 more rows left out)" in " ".join(call(*asked, "data.too_long=drop").out.split())


@pytest.mark.slow
def test_held_out_rows_are_answered_from_their_prompts_and_trained_ones_never(runs):
    shutil.copytree(runs / "held-out", "run")
    assert "2 of the 5 examples to score were not held out" in refused("eval", "run", "eval.size=5")
    call("eval", "run", "eval.size=2", "eval.score=exact", "eval.max_tokens=4")
    answers = read_json("run/evaluation.json")[0]["answers"]
    assert len(answers) == 2
    assert all({"prompt": each["prompt"].strip(), "response": each["expected"]} in NUMBERED for each in answers)


@pytest.mark.slow
def test_a_run_that_only_gets_worse_ends_early_and_says_so(runs):
    lines = metrics(runs / "worse")
    assert [line["eval_loss"] > lines[0]["eval_loss_before"] for line in lines] == [True, True]
    said = f"worse than the untuned one: the evaluation loss rose from {lines[0]['eval_loss_before']:.4f} to"
    assert said in (runs / "worse/events.jsonl").read_text()
    assert said in (runs / "worse/model/README.md").read_text()
    assert said in " ".join(call("export", runs / "worse", "--out", "merged").out.split())
    assert "worse than" not in (runs / "held-out/model/README.md").read_text()


def test_patience_counts_from_the_untuned_loss():
    counters, ends = Counters(eval_loss_before=1.0), []
    for counters.step, loss in enumerate([3.0, 2.0, 1.5], 1):
        ends.append(note_evaluation(counters, loss, patience=3))
    assert ends == [None, None, "3 evaluations brought no lower loss than the untuned model's."]
    assert counters.best_step == 3


@pytest.mark.slow
def test_patience_holds_across_a_resume_that_adds_it_or_changes_the_data(runs, world):
    """The losses on the learnt rows are far below any on others, and the best step on those was never saved."""
    shutil.copytree(runs / "learnt", "added")
    assert read_json("added/checkpoints/step-20/checkpoint.json")["counters"]["best_step"] < 20
    write_only("resume", "added", "train.steps=22", "eval.patience=5")
    shutil.copytree(runs / "learning", "changed")
    write_only("resume", "changed", "train.steps=12", f"eval.path={world.folder / 'eval.jsonl'}")
    run_together([Path("added"), Path("changed")])
    assert "checkpoint was not kept" in Path("added/events.jsonl").read_text()
    call("export", "added")

    counters = read_json(max(Path("changed/checkpoints").glob("*/checkpoint.json"), key=os.path.getmtime))["counters"]
    assert counters["eval_loss_before"] == pytest.approx(stock_loss(world.model, world.held_out), abs=1e-4)
    assert counters["best_eval_loss"] == pytest.approx(stock_loss(Path("changed/model"), world.held_out), abs=1e-4)
    assert counters["best_eval_loss"] > metrics("changed")[7]["eval_loss"]


def test_answers_are_marked_by_a_pattern_or_the_users_function():
    name, marks = scorer(Eval(pattern=r"#### (\d+)"))
    assert (name, marks("#### 3, no: #### 4", "so #### 4", ""), marks("4", "#### 4", "")) == (
        "pattern_match",
        True,
        False,
    )
    Path("marks.py").write_text("def near(answer, expected, prompt):\n    return len(prompt) / int(answer)")
    _, marks = scorer(Eval(score="marks.py:near"))
    assert marks("4", "", "ab") == 0.5
    with pytest.raises(Refusal, match="fails on 'four': ValueError"):
        marks("four", "", "")


def test_wsd_holds_the_rate_and_then_falls_towards_the_floor():
    train = Train(lr=1.0, min_lr=0.2, schedule="wsd", decay_share=0.5, warmup="2steps")
    assert [learning_rate(train, step, 8) for step in range(1, 10)] == pytest.approx(
        [0.5, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]
    )
