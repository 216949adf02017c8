"""Encoders and sequence-to-sequence models, regression and several labels: against stock transformers."""

import json
from pathlib import Path

import pytest
import torch
from datasets import ClassLabel, Dataset, Features, List, Value
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from launcher.check import reference, tiny
from launcher.check.batch import run_together

from support import encoders
from support.commands import call, curve, metrics, plan, read_json, refused, write_only
from support.models import on, train_all
from support.sweep import sampled

CLASSES = ["eggs", "ham", "spam"]
QUIET = ["checkpoint.every=never", "eval.size=0"]
# The model, what it learns, and how it is run.
CASES = {
    "bert-pairs": ("bert", "pairs", "method=full", *on("single")),
    "distilbert-several": ("distilbert", "several", "method=full", *on("fsdp")),
    "roberta-scores": ("roberta", "scores", "method=lora", *on("single")),
    "xlnet-reward": ("xlnet", "reward", "method=full", *on("single")),
    "t5-writes": ("t5", "writes", "method=full", "memory.activation_checkpointing=true", *on("fsdp")),
    "llama-several": ("llama", "several", "method=full", *on("single")),
    "llama-scores": ("llama", "scores", "method=full", *on("single")),
    "t5-writes-lora": ("t5", "writes", "method=lora", *on("ddp")),
    "t5-writes-zero3": ("t5", "writes", "method=full", *on("zero3")),
    "bart-writes": ("bart", "writes", "method=full", *on("zero2")),
    "bert-reward": ("bert", "reward", "method=full", *on("zero3")),
    "fnet-pairs": ("fnet", "pairs", "method=full", *on("fsdp")),
    **{
        f"{kind}-classes": (kind, "classes", "method=full", *on("single"))
        for kind in ("electra", "albert", "deberta-v2", "mpnet", "modernbert", "convbert", "t5", "bart")
    },
}
CHOSEN = sampled(list(CASES), list(CASES)[:6])
OUTPUTS = {"classes": 3, "pairs": 3, "several": 3, "scores": 1, "reward": 1, "writes": None}


def rows_for(goal, world):
    def row(at, given):
        text = {"text": given["response"]}
        return {
            "classes": text | {"label": CLASSES[at % 3]},
            "pairs": {"premise": given["prompt"], "hypothesis": given["response"], "label": CLASSES[at % 3]},
            "several": text | {"labels": [name for bit, name in enumerate(CLASSES) if at >> bit & 1]},
            "scores": text | {"label": at / 4},
            "reward": {name: given[name] for name in ("prompt", "chosen", "rejected")},
            "writes": {name: given[name] for name in ("prompt", "response")},
        }[goal]

    return [row(at, given) for at, given in enumerate(world.rows)]


@pytest.fixture(scope="module")
def runs(once, world):
    def make(folder):
        cases = {}
        for name in CHOSEN:
            kind, goal, *settings = CASES[name]
            base = folder / f"{name}-base"
            if kind == "llama":
                AutoModelForSequenceClassification.from_pretrained(
                    world.model, num_labels=OUTPUTS[goal]
                ).save_pretrained(base)
                tiny.tokenizer().save_pretrained(base)
            else:
                encoders.save(base, kind, OUTPUTS[goal], writes=goal == "writes")
            data = tiny.write_jsonl(folder / f"{goal}.jsonl", rows_for(goal, world))
            objective = {"reward": "reward", "writes": "sft"}.get(goal, "classify")
            job = [*world.basics, *reference.SETTINGS, *QUIET, f"model.name={base}", f"data.path={data}"]
            cases[name] = [
                *job,
                f"objective={objective}",
                *settings,
                *(["classify.problem=regression"] * (goal == "scores")),
            ]
        train_all(folder, cases)

    return once("encoders", make)


def stock_loss(model, tokenizer, goal, rows):
    def column(name):
        return [row[name] for row in rows]

    def encoded(*names, **options):
        return tokenizer(*map(column, names), padding=True, return_tensors="pt", **options)

    def alone(*names):  # for models whose outputs depend on padding
        return torch.cat(
            [model(**tokenizer(*(row[name] for name in names), return_tensors="pt")).logits for row in rows]
        )

    if goal == "writes":
        batch = encoded("prompt", text_target=column("response"))
        return model(**batch | {"labels": batch["labels"].masked_fill(batch["labels"] == 0, -100)}).loss
    if goal == "reward":
        return -torch.nn.functional.logsigmoid(alone("prompt", "chosen") - alone("prompt", "rejected")).mean()
    if goal == "scores":
        return model(**encoded("text"), labels=torch.tensor(column("label"))).loss
    if goal == "several":
        return model(
            **encoded("text"), labels=torch.tensor([[float(c in own) for c in CLASSES] for own in column("labels")])
        ).loss
    logits = alone("premise", "hypothesis") if goal == "pairs" else alone("text")
    return torch.nn.functional.cross_entropy(logits, torch.tensor(list(map(CLASSES.index, column("label")))))


@pytest.mark.slow
@pytest.mark.parametrize("name", CHOSEN)
def test_the_curve_and_the_result_are_stock_transformers(name, runs, world):
    _, goal, method, *_ = CASES[name]
    auto, rows = (
        AutoModelForSeq2SeqLM if goal == "writes" else AutoModelForSequenceClassification,
        rows_for(goal, world),
    )
    model, tokenizer = auto.from_pretrained(runs / f"{name}-base"), AutoTokenizer.from_pretrained(runs / f"{name}-base")
    if method == "method=lora":
        torch.manual_seed(0)
        targets = ["q", "k", "v", "o", "wi", "wo"] if goal == "writes" else r".*encoder.*(query|key|value|dense)"
        task = None if goal == "writes" else "SEQ_CLS"
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=targets, task_type=task))
    model.eval()
    expected = reference.train(
        model, lambda index: stock_loss(model, tokenizer, goal, reference.step_rows(rows, index))
    )
    assert curve(runs / name, "loss") == pytest.approx(curve(expected, "loss"), abs=1e-4)
    assert curve(runs / name, "grad_norm") == pytest.approx(curve(expected, "grad_norm"), rel=1e-3)

    result = runs / name / "model"
    found = stock_loss(auto.from_pretrained(result), AutoTokenizer.from_pretrained(result), goal, rows)
    assert found.item() == pytest.approx(stock_loss(model, tokenizer, goal, rows).item(), abs=1e-3)
    assert "it gives the run's own" in (result / "README.md").read_text()


@pytest.mark.slow
def test_a_pipeline_reads_each_result_as_it_was_trained(runs):
    for name in ("distilbert-several", "llama-several"):
        classify = pipeline("text-classification", str(runs / name / "model"), top_k=None)
        logits = classify.model(**classify.tokenizer("red tea", return_tensors="pt")).logits[0]
        scores = {each["label"]: each["score"] for each in classify(["red tea"])[0]}
        assert scores == pytest.approx(dict(zip(CLASSES, logits.sigmoid().tolist(), strict=True)), abs=1e-5)
    config = read_json(runs / "roberta-scores/model/config.json")
    assert (config["problem_type"], config["hidden_dropout_prob"]) == ("regression", 0.1)


@pytest.mark.slow
def test_a_sequence_to_sequence_run_answers_as_its_result_does(runs, world):
    result = runs / "t5-writes/model"
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(result), AutoTokenizer.from_pretrained(result)
    written = model.generate(**tokenizer("red tea", return_tensors="pt"), max_new_tokens=5)[0]
    said = call("sample", runs / "t5-writes", "red tea", "--max-tokens", 5).out
    assert said.strip() == tokenizer.decode(written, skip_special_tokens=True).strip()


@pytest.mark.slow
@pytest.mark.sweep
def test_answers_are_marked_a_run_moves_and_an_encoder_gives_rewards(runs, world, tmp_path):
    scoring = [f"eval.path={world.folder / 'eval.jsonl'}", "eval.score=exact", "eval.max_tokens=4", "--json"]
    assert {"eval_loss", "eval_exact_match"} <= json.loads(call("eval", runs / "t5-writes", *scoring).out).keys()

    job = [*world.basics, *reference.SETTINGS, *QUIET, f"model.name={runs}/bert-pairs-base", "objective=classify"]
    job += [f"data.path={runs}/pairs.jsonl", "train.decay_steps=6"]
    rl = ["objective=grpo", f"rl.reward={runs}/xlnet-reward", "rl.max_tokens=4", "rl.group_size=2", "train.steps=1"]
    cases = {
        "moved": [*job, "method=full", "train.steps=3", *on("zero3")],
        "rl": [*world.basics, *QUIET, *rl, *on("single")],
    }
    train_all(tmp_path, cases | {"quantised": [*job, "method=qlora", "precision=bf16", *on("single")]})
    write_only("resume", tmp_path / "moved", "train.steps=6", *on("single"))
    run_together([tmp_path / "moved"])
    assert curve(tmp_path / "moved", "loss") == pytest.approx(curve(runs / "bert-pairs", "loss"), abs=1e-4)
    assert (tmp_path / "quantised/model/config.json").is_file()
    judge = pipeline("text-classification", str(runs / "xlnet-reward/model"), function_to_apply="none")
    for line in map(json.loads, (tmp_path / "rl/rollouts.jsonl").read_text().splitlines()):
        wanted = judge({"text": line["prompt"], "text_pair": line["completion"]})["score"]
        assert line["reward"] == pytest.approx(wanted, abs=1e-4)
    assert metrics(tmp_path / "rl")


def shown(world, rows, *overrides):
    data = tiny.write_jsonl(Path("rows.jsonl"), rows) if isinstance(rows, list) else rows
    out = call("data", *world.basics, f"data.path={data}", "eval.size=0", *overrides, "--json").out
    return [json.loads(line) for line in out.splitlines()]


def test_labels_that_are_lists_or_fractions_decide_the_problem(world):
    def labels(rows, *overrides):
        rows = (
            [{"text": f"row {at}", "label": each} for at, each in enumerate(rows)] if isinstance(rows, list) else rows
        )
        return [line["label"] for line in shown(world, rows, "objective=classify", *overrides)]

    assert labels([["a", "b"], [], "B", '["b"]']) == [["a", "b"], [], ["b"], ["b"]]
    assert labels([[0, 1, 1], [1.0, 0.0, 0.0]], "classify.labels=x,y,z") == [["y", "z"], ["x"]]
    assert labels([[2], [0, 1]], "classify.labels=x,y,z") == [["z"], ["x", "y"]]
    assert labels([at / 8 for at in range(30)]) == [at / 8 for at in range(30)]
    assert labels([1, 2, 2, 1]) == ["1", "2", "2", "1"]
    features = Features({"text": Value("string"), "labels": List(ClassLabel(names=["joy", "fear"]))})
    Dataset.from_dict({"text": ["a", "b"], "labels": [[1], [0, 1]]}, features).to_parquet("set.parquet")
    assert labels(Path("set.parquet")) == [["fear"], ["joy", "fear"]]

    tiny.write_jsonl(Path("bad.jsonl"), [{"text": "a", "label": each} for each in (0.5, "high")])
    job = ["data", *world.basics, "objective=classify", "data.path=bad.jsonl", "eval.size=0"]
    assert "'high' is no number" in refused(*job, "classify.problem=regression")


def test_long_texts_are_cut_as_the_tokenizer_cuts_them_and_a_response_stays_whole(world, tmp_path):
    base = encoders.save(tmp_path / "roberta", "roberta")
    rows = [{"prompt": "a" * 100, "response": "b" * 20, "label": each} for each in "xy"]
    wanted = AutoTokenizer.from_pretrained(base)("a" * 100, "b" * 20, truncation=True, max_length=79)["input_ids"]
    assert shown(world, rows, f"model.name={base}", "objective=classify")[0]["input_ids"] == wanted

    base = encoders.save(tmp_path / "t5", "t5", writes=True)
    rows = [{"prompt": "a" * 100, "response": "b" * length} for length in (10, 50)]
    (only,) = shown(world, rows, f"model.name={base}", "data.max_length=32")
    target = AutoTokenizer.from_pretrained(base)(text_target="b" * 10)["input_ids"]
    assert only["labels"] == [-100] * 20 + target and only["input_ids"][19] == tiny.EOS


def test_what_such_a_model_cannot_do_is_refused_and_its_memory_is_traced(world, tmp_path):
    bert, t5 = encoders.save(tmp_path / "bert", "bert"), encoders.save(tmp_path / "t5", "t5", writes=True)
    job = ["plan", *world.basics, "hardware=cpu"]
    assert "Use objective=classify, reward or embed" in refused(*job, f"model.name={bert}")
    assert "needs a causal language model" in refused(*job, f"model.name={t5}", "objective=dpo")
    assert "overflows fp16" in refused(*job, f"model.name={t5}", "precision=fp16")
    assert "model.chat_template is for causal" in refused(*job, f"model.name={t5}", "model.chat_template=plain")
    for overrides in ([f"model.name={t5}", "data.max_length=64"], [f"model.name={bert}", "objective=classify"]):
        planned = plan(*world.basics, "hardware=8xa100_40gb", *overrides)
        assert planned["ranks"][0]["parts"]["activations"] > 0 and not planned["warnings"]
