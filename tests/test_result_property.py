"""Whatever the method, the model and the starting point, a result equals its run, or the job is refused."""

import random
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from launcher.check import tiny
from launcher.check.batch import run_together

from support.cards import examples, loaded, token_loss
from support.commands import call, metrics, write_only
from support.models import on
from support.sweep import IS_SWEEP

pytestmark = pytest.mark.slow

CHOICES = {
    "method": ["lora", "qlora", "dora", "full", "lora", "lora_int8"],
    "tied": [True, False],
    "tokens": [False, True, False],
    "targets": ["all-linear", "all-linear,lm_head", "attention", "also the embeddings"],
    "start": [None, "plain", "resized", "embeddings apart", None, "head adapted"],
    "head": ["sft", "sft", "classify", "sft", "reward"],
    "architecture": ["llama", "qwen3", "gemma2", "gpt2", "mixtral", "gpt_oss"],
}
COUNT = 90 if IS_SWEEP else 6
ROWS = [row | {"label": "ab"[at % 2]} for at, row in enumerate(tiny.rows(6))]
ROWS[0]["response"] += " <tea>"
FIELDS = {"sft": ("prompt", "response"), "reward": ("prompt", "chosen", "rejected"), "classify": ("text", "label")}


def cases():
    """Each choice is dealt from a shuffled deck, so that a few cases have every one of them."""
    # The checkpoint has a tied pair under one name, and the starting adapter has older values under both.
    yield dict(zip(CHOICES, ("lora", True, True, "attention", "resized", "sft", "llama"), strict=True))
    chance, decks = random.Random(0), {name: [] for name in CHOICES}
    for _ in range(COUNT):
        for name, deck in decks.items():
            deck += [] if deck else chance.sample(CHOICES[name], len(CHOICES[name]))
        case = {name: deck.pop() for name, deck in decks.items()}
        yield case | ({"start": None} if case["method"] == "full" else {})


CASES = {
    f"{at}-{'-'.join(str(each).replace(' ', '_') for each in case.values())}": case for at, case in enumerate(cases())
}


def attention(case):
    return ["c_attn"] if case["architecture"] == "gpt2" else ["q_proj", "v_proj"]


def embeddings(case):
    return "wte" if case["architecture"] == "gpt2" else "embed_tokens"


def save_adapter(case, folder):
    """As someone else's script leaves it. Returns their model."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder / "base", attn_implementation="eager"),
        tiny.tokenizer(),
    )
    if case["start"] == "resized":
        tokenizer.add_tokens(["<cup>"])
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    config = LoraConfig(
        r=2,
        target_modules=attention(case) + ["lm_head"] * (case["start"] == "head adapted"),
        modules_to_save=[embeddings(case), "lm_head"] if case["start"] == "embeddings apart" else None,
        use_dora=case["method"] == "dora",
    )
    model = get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05 * parameter.requires_grad)
    model.save_pretrained(folder / "adapter")
    tokenizer.save_pretrained(folder / "adapter")
    return model


def data(case, folder):
    arguments = [f"model.name={folder / 'base'}", f"data.path={folder / 'rows.jsonl'}", f"objective={case['head']}"]
    arguments += [f"model.adapter={folder / 'adapter'}"] if case["start"] else []
    return [*arguments, f"hardware.cache_dir={folder / 'cache'}", *["model.add_tokens=<tea>"] * case["tokens"]]


def settings(case, folder):
    targets = {
        "attention": [f"lora.targets={','.join(attention(case))}"],
        "also the embeddings": [f"lora.also_train={embeddings(case)}"],
    }.get(case["targets"], [f"lora.targets={case['targets']}"])
    method = ["lora.dora=true"] if case["method"] == "dora" else [f"method={case['method']}"]
    has_experts = case["architecture"] == "gpt_oss" and case["method"] != "dora" and not case["start"]
    length = ["train.steps=3", "train.lr=0.02", "lora.r=2", f"eval.path={folder / 'rows.jsonl'}", "eval.every=never"]
    length.append("eval.keep_apart=false")
    return [*data(case, folder), *method, *targets, f"lora.experts={has_experts}", *length, *on("single")]


@pytest.fixture(scope="module")
def runs(once):
    def make(root):
        for name, case in CASES.items():
            tiny.save_model((folder := root / name) / "base", case["architecture"], tie_word_embeddings=case["tied"])
            rows = [row | {"text": row["response"]} for row in ROWS]
            tiny.write_jsonl(folder / "rows.jsonl", [{key: row[key] for key in FIELDS[case["head"]]} for row in rows])
            if case["start"]:
                theirs = save_adapter(case, folder)
                if case["head"] == "sft" and case["method"] in ("lora", "dora") and not case["tokens"]:
                    (folder / "start").write_text(str(token_loss(theirs, examples(*data(case, folder)))))
            outcome = write_only(*settings(case, folder), f"output_dir={folder / 'run'}", expect=None)
            if outcome.code:
                (folder / "refusal").write_text(f"{outcome.code} {outcome.err}")
        run_together([root / name / "run" for name in CASES if not (root / name / "refusal").exists()])

    return once("result-property", make)


@torch.no_grad()
def loss(case, folder, result):
    model, tokenizer = loaded(result)
    if case["head"] == "sft":
        return token_loss(model, examples(*data(case, folder)))

    def scores(texts):
        return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits

    if case["head"] == "reward":
        chosen, rejected = (
            scores([f"{row['prompt']}\n{row[side]}</s>" for row in ROWS]) for side in ("chosen", "rejected")
        )
        return -torch.nn.functional.logsigmoid(chosen - rejected).mean().item()
    labels = torch.tensor([model.config.label2id[row["label"]] for row in ROWS])
    return torch.nn.functional.cross_entropy(scores([row["response"] for row in ROWS]), labels).item()


def makes_sense(case):
    has_no_token_head = case["head"] != "sft"
    if case["start"]:  # its layers take the place of lora.targets
        return has_no_token_head or not (case["start"] == "head adapted" and case["tokens"])
    return case["method"] == "full" or not (has_no_token_head and "lm_head" in case["targets"])


@pytest.mark.parametrize("name", CASES)
def test_a_result_equals_its_run_or_the_job_is_refused(name, runs):
    case, folder = CASES[name], runs / name
    if (folder / "refusal").exists():
        assert not makes_sense(case), (folder / "refusal").read_text()
        assert (folder / "refusal").read_text().startswith("2 Cannot launch") and not (folder / "run").exists()
        return
    lines = metrics(folder / "run")
    if (folder / "start").exists():
        assert lines[0]["eval_loss_before"] == pytest.approx(float((folder / "start").read_text()), abs=1e-4)
    call("export", folder / "run", "--out", "merged")
    # int8 rounds activations by what else is in the batch, which merged weights cannot.
    tolerance = 0.03 if case["method"] == "lora_int8" else 2e-4
    assert abs(lines[-1]["eval_loss"] - lines[0]["eval_loss_before"]) > tolerance, "training must have had an effect"
    for result in (folder / "run/model", Path("merged")):
        assert loss(case, folder, result) == pytest.approx(lines[-1]["eval_loss"], abs=tolerance)


def test_the_cases_have_every_choice():
    assert {name: {case[name] for case in CASES.values()} for name in CHOICES} == {
        name: set(values) for name, values in CHOICES.items()
    }
    assert sum(map(makes_sense, CASES.values())) >= 0.7 * len(CASES)
