"""Context parallelism, tiled MLPs and offloaded activations, on real workers against plain PyTorch."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from launcher.check import reference, tiny
from launcher.check.batch import run_together

from support.commands import call, curve, metrics, read_json, write_only
from support.models import on, train_all
from support.objectives import OBJECTIVES, plain_curve
from support.sweep import sampled

pytestmark = pytest.mark.slow

FULL, SPLIT, SAVINGS = "method=full", "parallel.context=2", ["memory.tiled_mlp=true", "memory.activation_offload=true"]
YARN = {"rope_type": "yarn", "factor": 4.0}
MODELS = {
    "llama": ("llama", {}),
    "gemma2": ("gemma2", {}),  # a sliding window and soft caps
    "odd_heads": ("llama", {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 1}),
    "gpt_oss": ("gpt_oss", {}),
}
# Each run's model, what plain PyTorch does for it, and its settings.
CASES = {
    "ddp": ("llama", "full", [FULL, SPLIT, *on("ddp")]),
    "fsdp": ("llama", "full", [FULL, SPLIT, *on("fsdp"), *SAVINGS]),
    "zero3": ("llama", "full", [FULL, SPLIT, *on("zero3"), *SAVINGS]),
    "two-groups": ("llama", "full", [FULL, SPLIT, *on("hsdp", 4)]),
    "more-ranks-than-key-heads": ("llama", "full", [FULL, "parallel.context=4", *on("fsdp", 4)]),
    "tiled": ("llama", "full", [FULL, SAVINGS[0], *on("single")]),
    "offloaded": ("llama", "lora", [SAVINGS[1], *on("single")]),
    "qlora": ("llama", "qlora", ["method=qlora", SPLIT, *on("fsdp"), *SAVINGS]),
    "kl": ("llama", "kl", [OBJECTIVES["kl"], SPLIT, *on("fsdp"), "memory.chunked_loss=false"]),
    "dpo": ("llama", "dpo", [OBJECTIVES["dpo"], SPLIT, *on("ddp"), *SAVINGS]),
    "window": ("gemma2", "full", [FULL, SPLIT, *on("fsdp")]),
    "odd-heads": ("odd_heads", "lora", [SPLIT, *on("ddp")]),
    "experts-and-sinks": ("gpt_oss", "full", [FULL, SPLIT, *on("fsdp"), *SAVINGS]),
}
SAMPLE = ["ddp", "two-groups", "tiled", "dpo"]
CASES = {name: CASES[name] for name in sampled(CASES, SAMPLE)}


@pytest.fixture(scope="module")
def rows(world):
    """The last is a step of its own, with 61 tokens of which only the last 2 are targets."""
    return [*world.rows[:-1], {"prompt": "tea " * 14 + "a", "response": "b", "chosen": "c", "rejected": "d"}]


@pytest.fixture(scope="module")
def runs(once, world, rows):
    def make(folder):
        for name, (kind, changes) in MODELS.items():
            tiny.save_model(folder / "models" / name, kind, **changes)
        job = [*world.arguments, f"data.path={tiny.write_jsonl(folder / 'rows.jsonl', rows)}"]
        cases = {name: [*job, f"model.name={folder / 'models' / each[0]}", *each[2]] for name, each in CASES.items()}
        cases["moved"] = [*job, FULL, SPLIT, *on("fsdp"), "train.steps=3", f"train.decay_steps={reference.STEPS}"]
        scaling = [f"model.config.rope_scaling.{name}={value}" for name, value in YARN.items()]
        cases |= {"yarn": [*job, *scaling, *on("single")], "yarn-full": [*job, FULL, *scaling, SPLIT, *on("ddp")]}
        train_all(folder, cases)
        write_only("resume", folder / "moved", *on("single"), "parallel.context=1", f"train.steps={reference.STEPS}")
        run_together([folder / "moved"])

    return once("long_sequences", make)


def expected(model, kind, rows):
    if kind in OBJECTIVES:
        world = SimpleNamespace(model=model, rows=rows)
        return plain_curve(kind, reference.load(model, {}), reference.load(model), world)
    if kind == "qlora":
        bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        tokenizer = AutoTokenizer.from_pretrained(model)
        stock = reference.load(model, {}, quantization_config=bits, device_map={"": "cpu"}).train()
        return curve(
            reference.train(stock, lambda i: stock(**reference.padded(tokenizer, reference.step_rows(rows, i))).loss)
        )
    return curve(reference.fine_tune(model, rows, {} if kind == "lora" else None)[1])


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient_norm_match_plain_pytorch(name, runs, rows):
    model, kind, settings = CASES[name]
    assert curve(runs / name) == pytest.approx(expected(runs / "models" / model, kind, rows), abs=1e-4)
    plan, asked = read_json(runs / name / "plan.json"), " ".join(settings)
    assert f"parallel.context={plan['context_size']}" in asked or ("parallel" not in asked and plan["world_size"] == 1)
    assert (plan["tiled_mlp"], plan["offloaded_blocks"] == 2) == (SAVINGS[0] in asked, SAVINGS[1] in asked)


def test_counts_and_evaluation_are_those_of_one_process(runs):
    alone, split = metrics(runs / "tiled"), metrics(runs / "two-groups")
    assert (alone[2]["tokens"], alone[2]["targets"]) == (61, 2)
    assert curve(split, "tokens", "targets") == curve(alone, "tokens", "targets")
    assert split[-1]["eval_loss"] == pytest.approx(alone[-1]["eval_loss"], abs=1e-4)


def test_a_checkpoint_moves_between_context_sizes(runs, rows, world):
    assert "Going on from step 3" in (runs / "moved/events.jsonl").read_text()
    assert curve(runs / "moved") == pytest.approx(expected(world.model, "full", rows), abs=1e-4)


@pytest.mark.parametrize("name", ["yarn", "yarn-full"])
def test_rope_scaling_is_trained_with_and_kept(name, runs, rows, world):
    config = AutoConfig.from_pretrained(world.model)
    config.rope_parameters |= YARN | {"original_max_position_embeddings": config.max_position_embeddings}
    scaled = curve(reference.fine_tune(world.model, rows, {} if name == "yarn" else None, config=config)[1])
    assert curve(runs / name) == pytest.approx(scaled, abs=1e-4)
    assert scaled[0] != pytest.approx(metrics(runs / "ddp")[0]["loss"], abs=1e-3)
    call("export", runs / name, "--out", "merged")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    with torch.no_grad():
        loss = merged(**reference.padded(AutoTokenizer.from_pretrained("merged"), world.held_out)).loss.item()
    assert loss == pytest.approx(metrics(runs / name)[-1]["eval_loss"], abs=1e-4)
