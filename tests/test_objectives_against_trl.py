"""Preference objectives, reward models, classifiers and Muon: against TRL, transformers and torch."""

import json
import re
from pathlib import Path

import pytest
import torch
from datasets import ClassLabel, Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.optimizers.muon import orthogonalised

from support.commands import call, curve, metrics, plan, refused, write_only
from support.models import on, train_all
from support.objectives import plain_curve
from support.sweep import sampled

pytestmark = pytest.mark.slow

CLASSES, STEPS = ["spam", "ham", "eggs"], 3
MUON = ["train.optimizer=muon", "train.steps=4", "train.decay_steps=4", "checkpoint.every=never", "eval.every=never"]
OBJECTIVES = {"orpo": "full", "kto": "lora", "reward": "lora", "classify": "lora"}
MOVED = sampled(OBJECTIVES, ["orpo", "classify"])

VARIANTS = {
    "ipo": ["objective=ipo", "ipo.beta=0.5"],
    "simpo": ["objective=simpo"],
    "smoothed": ["objective=dpo", "dpo.label_smoothing=0.2"],
}


def rows_for(objective, world):
    if objective == "classify":
        return [{"text": row["response"], "label": CLASSES[index % 3]} for index, row in enumerate(world.rows)]
    if objective == "kto":
        return [
            {"prompt": row["prompt"], "completion": row["response"], "label": index % 3 > 0}
            for index, row in enumerate(world.rows)
        ]
    return [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in world.rows]


@pytest.fixture(scope="module")
def runs(once, world):
    """`NAME` is a full fine-tune on one batch. `NAME-muon` is alone. `NAME-moved` begins under FSDP."""

    def make(folder):
        for name, labels in {"reward": 1, "classify": 3}.items():
            torch.manual_seed(1)
            AutoModelForSequenceClassification.from_pretrained(world.model, num_labels=labels).save_pretrained(
                folder / f"{name}-base"
            )
            tiny.tokenizer().save_pretrained(folder / f"{name}-base")
        tiny.save_model(folder / "other", seed=1)
        cases = {}
        for name, method in OBJECTIVES.items():
            data = tiny.write_jsonl(folder / f"{name}.jsonl", rows_for(name, world))
            job = [
                *world.arguments,
                f"objective={name}",
                f"data.path={data}",
                f"eval.path={data}",
                "eval.keep_apart=false",
            ]
            start = {"kto": f"reference={folder / 'other'}", "orpo": "train.seed=0"}.get(
                name, f"model.name={folder}/{name}-base"
            )
            one_batch = [
                f"data.limit={reference.BATCH}",
                f"train.steps={STEPS}",
                "eval.size=0",
                "checkpoint.every=never",
            ]
            cases[name] = [*job, start, "method=full", *one_batch, *on("single")]
            cases[f"{name}-muon"] = [*job, f"method={method}", *MUON, *on("single")]
            if name in MOVED:
                split = ["parallel.context=2"] if name in ("orpo", "reward") else []
                cases[f"{name}-moved"] = [*job, f"method={method}", *MUON, "train.steps=2", *on("fsdp"), *split]
        for name, settings in VARIANTS.items():
            cases[name] = [*world.arguments, *settings, "method=full", *one_batch * (name != "smoothed"), *on("single")]
        train_all(folder, cases)
        for name in MOVED:
            write_only("resume", folder / f"{name}-moved", *on("single"), "parallel.context=1", "train.steps=4")
        run_together([folder / f"{name}-moved" for name in MOVED])

    return once("more_objectives", make)


def trl_losses(objective, runs, world):
    from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, RewardConfig, RewardTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    settings = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    settings |= {"max_steps": STEPS, "learning_rate": reference.LR, "lr_scheduler_type": "cosine", "logging_steps": 1}
    settings |= {"max_grad_norm": reference.CLIP, "weight_decay": reference.DECAY, "gradient_checkpointing": False}
    settings |= {"per_device_train_batch_size": reference.BATCH}
    rows = [row | {"prompt": row["prompt"] + "\n"} for row in rows_for(objective, world)[: reference.BATCH]]
    if objective == "kto":  # TRL shuffles before it pairs each prompt with the response before it
        order = list(Dataset.from_dict({"at": range(len(rows))}).shuffle(seed=42)["at"])
        rows = [rows[order.index(at)] for at in range(len(rows))]
    common = {"train_dataset": Dataset.from_list(rows), "processing_class": AutoTokenizer.from_pretrained(world.model)}
    load = AutoModelForCausalLM.from_pretrained
    if objective == "orpo":
        trainer = ORPOTrainer(load(world.model), ORPOConfig(**settings), **common)
    elif objective == "simpo":
        trainer = CPOTrainer(load(world.model), CPOConfig(loss_type="simpo", cpo_alpha=0, beta=2, **settings), **common)
    elif objective == "ipo":
        config = DPOConfig(loss_type=["ipo"], beta=0.5, **settings)
        trainer = DPOTrainer(load(world.model), load(world.model), config, **common)
    elif objective == "kto":
        trainer = KTOTrainer(load(world.model), load(runs / "other"), KTOConfig(**settings), **common)
    else:
        model = AutoModelForSequenceClassification.from_pretrained(runs / "reward-base")
        trainer = RewardTrainer(model, RewardConfig(**settings), **common)
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


@pytest.mark.parametrize("objective", ["orpo", "kto", "reward", "ipo", "simpo"])
def test_losses_equal_trls(objective, runs, world):
    assert curve(runs / objective, "loss") == pytest.approx(trl_losses(objective, runs, world), abs=1e-4)
    assert objective != "kto" or max(curve(runs / objective, "kl")) > 0.1, "the baseline must play a part"


def test_label_smoothing_is_a_soft_target(runs, world):
    expected = plain_curve("dpo", reference.load(world.model), reference.load(world.model), world, sureness=0.8)
    assert curve(runs / "smoothed") == pytest.approx(expected, abs=1e-4)


def test_classification_equals_transformers(runs, world):
    model = AutoModelForSequenceClassification.from_pretrained(runs / "classify-base")
    rows = rows_for("classify", world)[: reference.BATCH]
    batch = AutoTokenizer.from_pretrained(world.model)([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([sorted(CLASSES).index(row["label"]) for row in rows])
    expected = reference.train(model, lambda _: model(**batch, labels=labels).loss, STEPS)
    assert curve(runs / "classify") == pytest.approx(curve(expected), abs=1e-4)


@pytest.mark.parametrize("objective", MOVED)
def test_muon_gives_one_curve_alone_under_fsdp_and_across_a_resume(objective, runs):
    alone, moved = runs / f"{objective}-muon", runs / f"{objective}-moved"
    assert "Going on from step 2" in (moved / "events.jsonl").read_text()
    assert curve(moved) == pytest.approx(curve(alone), abs=1e-4)
    assert metrics(moved)[-1]["eval_loss"] == pytest.approx(metrics(alone)[-1]["eval_loss"], abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_muons_steps_are_torchs(dtype):
    """torch orthogonalises in bf16 whatever the precision, so in fp32 the two differ by that rounding."""
    from launcher.optimizers.base import Matrix
    from launcher.optimizers.muon import Muon

    torch.manual_seed(0)
    start = torch.randn(24, 16)
    ours, theirs = start.clone(), start.clone()
    optimizer = Muon().build([{"params": [ours], "weight_decay": 0.1, "lr": 0.01}], (0.9, 0.999))
    optimizer.state[ours]["exp_avg"] = torch.zeros_like(ours)
    Muon().take_matrices(optimizer, [Matrix(ours, slice(None), lambda whole: whole)], dtype)
    stock = torch.optim.Muon([theirs], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn_like(start)
        optimizer.step()
        stock.step()
    assert (ours - theirs).norm() / (theirs - start).norm() < (1e-5 if dtype == torch.bfloat16 else 0.03)
    stack = torch.randn(3, 8, 5)
    torch.testing.assert_close(orthogonalised(stack)[1], orthogonalised(stack[1]))


@pytest.mark.parametrize("objective", ["reward", "classify"])
@pytest.mark.parametrize("merged", [False, True])
def test_heads_load_as_their_cards_say_and_score_as_they_did(objective, merged, runs, world, monkeypatch):
    run, rows = runs / f"{objective}-muon", rows_for(objective, world)
    if merged:
        call("export", run, "--out", "merged")
    monkeypatch.chdir("merged" if merged else run / "model")
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], loaded := {})

    def scores(texts):
        return loaded["model"](**loaded["tokenizer"](texts, padding=True, return_tensors="pt")).logits

    if objective == "reward":
        chosen, rejected = (
            scores([f"{row['prompt']}\n{row[side]}</s>" for row in rows]) for side in ("chosen", "rejected")
        )
        loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean()
    else:
        labels = torch.tensor([loaded["model"].config.label2id[row["label"]] for row in rows])
        loss = torch.nn.functional.cross_entropy(scores([row["text"] for row in rows]), labels)
    assert loss.item() == pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-4)
    assert loss.item() < metrics(run)[0]["eval_loss_before"]


def test_labels_as_people_save_them(world):
    def labels(objective, path, *more):
        printed = call(
            "data", *world.basics, f"objective={objective}", f"data.path={path}", "eval.size=0", *more, "--json"
        )
        return [json.loads(line)["label"] for line in printed.out.splitlines()]

    Path("kto.csv").write_text("prompt,completion,Label\na,b,TRUE\na,c,0\na,d,1.0\na,e,\n")
    assert labels("kto", "kto.csv") == ["true", "false", "true"]
    Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}).cast_column(
        "label", ClassLabel(names=["no", "aye"])
    ).save_to_disk("saved")
    assert labels("classify", "saved") == ["aye", "no"]
    Path("odd.csv").write_text("prompt,completion,label\na,b,good\na,c,bad\n")
    job = [*world.basics, "data.path=odd.csv"]
    assert "must be true or false, and is 'good'" in refused("data", *job, "objective=kto")
    assert "the labels 'bad'" in refused("data", *job, "objective=classify", "classify.labels=good,fair")
    assert "data.label_field" in refused("data", *world.basics, "objective=kto", "data.path=shipped:cafe_orders.jsonl")
    assert "needs chosen and rejected responses" in refused("data", *job, "objective=dpo")


def test_muon_is_refused_under_zero_and_keeps_one_moment_for_matrices(world):
    job = [*world.basics, "hardware=2cpu", "train.optimizer=muon"]
    assert "needs whole matrices" in refused("plan", *job, "strategy=zero2")
    made = plan(*job)
    assert made["ranks"][0]["parts"]["optimizer"] == 4 * made["model"]["trainable"]
