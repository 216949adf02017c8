"""Methods, precisions, optimizers and offloading on every strategy, on real workers."""

import math
from functools import cache

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from launcher.check import reference, tiny
from launcher.check.batch import run_together

from support.commands import call, curve, metrics, read_json, write_only
from support.sweep import sampled

pytestmark = pytest.mark.slow

EVERY = ("single", "ddp", "fsdp", "hsdp", "zero1", "zero2", "zero3")
FULL = "method=full"
# Each kind of run, with its settings and the strategies that it runs under.
KINDS = {
    "lora": ([], EVERY),
    "dora": (["lora.dora=true"], EVERY),
    "rslora": (["lora.rslora=true"], ("single",)),
    "also_train": (["lora.also_train=embed_tokens,norm"], ("fsdp", "zero3")),
    "qlora": (["method=qlora"], EVERY),
    "qdora": (["method=qlora", "lora.dora=true"], ("single", "zero3")),
    "int8": (["method=lora_int8"], EVERY),
    "qlora_bf16": (["method=qlora", "precision=bf16"], EVERY),
    "bf16": ([FULL, "precision=bf16"], EVERY),
    "fp16": ([FULL, "precision=fp16"], EVERY),
    "bf16_pure": ([FULL, "precision=bf16_pure"], EVERY[:4]),
    "8bit": ([FULL, "train.optimizer=adamw_8bit"], EVERY),
    "paged": ([FULL, "train.optimizer=paged_adamw_8bit"], ("ddp",)),
    "full": ([FULL], EVERY[1:]),
    "gemma2": ([FULL], ("ddp", "fsdp", "zero3")),
    "mixtral": ([FULL], ("ddp", "fsdp", "zero3")),
    "gpt2": ([], ("ddp", "fsdp", "zero3")),
}
OTHER_MODELS = ("gemma2", "gpt2", "mixtral")
BITS = {
    "qlora": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
PLAIN_PATH = ["memory.packing=false", "memory.chunked_loss=false"]
# Settings that must not change the result ride on runs that are compared with a reference within 1e-4.
RIDERS = {
    **{f"qlora-{each}": ["memory.activation_checkpointing=true"] for each in EVERY[1:]},
    "lora-zero3": ["offload=all"],
    "full-ddp": ["hardware.speeds=3,1", *PLAIN_PATH],
    "full-fsdp": ["hardware.speeds=3,1", "offload=all"],
    "full-hsdp": ["offload=all"],
    "full-zero1": ["offload=optimizer"],
    "full-zero2": ["offload=optimizer"],
    "full-zero3": ["offload=optimizer", *PLAIN_PATH],
    "gemma2-zero3": ["offload=all"],
}
# Every kind occurs.
SAMPLE = """
    lora-zero3 dora-fsdp rslora-single also_train-fsdp qlora-single qlora-fsdp qdora-single qdora-zero3 int8-fsdp
    qlora_bf16-single qlora_bf16-fsdp bf16-zero2 fp16-ddp bf16_pure-single 8bit-fsdp paged-ddp full-ddp full-zero1
    gemma2-fsdp mixtral-zero3 gpt2-ddp
"""
RUNS = sampled([f"{kind}-{each}" for kind, (_, strategies) in KINDS.items() for each in strategies], SAMPLE.split())


def named(*kinds):
    return [name for name in RUNS if name.partition("-")[0] in kinds]


@pytest.fixture(scope="module")
def runs(once, world):
    def make(folder):
        for kind in OTHER_MODELS:
            tiny.save_model(folder / kind, kind)
        for name in named(*KINDS):
            kind, _, strategy = name.partition("-")
            model = [f"model.name={folder / kind}"] if kind in OTHER_MODELS else []
            ranks = {"single": 1, "hsdp": 4}.get(strategy, 2)
            layout = [f"strategy={strategy}", "hardware=cpu", f"hardware.devices_per_node={ranks}"]
            write_only(
                *world.arguments, *model, *KINDS[kind][0], *RIDERS.get(name, ()), *layout, f"output_dir={folder / name}"
            )
        run_together([folder / name for name in named(*KINDS)])

    return once("methods", make)


def quantised(world, kind, lora=None):
    # In eval mode bitsandbytes repacks its weights for inference on some CPUs.
    return reference.load(
        world.model, lora, quantization_config=BitsAndBytesConfig(**BITS[kind]), device_map={"": "cpu"}
    ).train()


@pytest.fixture(scope="module")
def stock(runs, world):
    """`stock(name)`: the model and the curve that stock transformers, peft and bitsandbytes give for a kind of run."""
    adapters = {
        "dora": {"use_dora": True},
        "rslora": {"use_rslora": True},
        "also_train": {"modules_to_save": ["embed_tokens", "model.norm"]},
        "lora": {},
        "gpt2": {},
    }
    tokenizer = AutoTokenizer.from_pretrained(world.model)

    @cache
    def trained(kind):
        if kind not in BITS:
            return reference.fine_tune(
                runs / kind if kind in OTHER_MODELS else world.model, world.rows, adapters.get(kind)
            )
        model = quantised(world, kind, lora={})
        return model, reference.train(
            model, lambda index: model(**reference.padded(tokenizer, reference.step_rows(world.rows, index))).loss
        )

    return lambda name: trained(name.partition("-")[0])


@pytest.fixture(scope="module")
def full(stock):
    return stock("full")[1]


def logits(model, world):
    batch = reference.padded(AutoTokenizer.from_pretrained(world.model), world.held_out)
    with torch.no_grad():
        return model(**batch).logits[batch["attention_mask"].bool()]


def held_out_loss(model, world):
    with torch.no_grad():
        return model(**reference.padded(AutoTokenizer.from_pretrained(world.model), world.held_out)).loss.item()


@pytest.mark.parametrize("name", named("lora", "dora", "rslora", "also_train", "qlora"))
def test_adapters_match_stock_peft(name, runs, world, stock):
    model, expected = stock(name)
    assert curve(runs / name) == pytest.approx(curve(expected), abs=1e-4)
    base = quantised(world, "qlora") if name.startswith("qlora") else reference.load(world.model)
    loaded = PeftModel.from_pretrained(base, runs / name / "model").train(model.training)
    torch.testing.assert_close(logits(loaded, world), logits(model, world), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in named(*BITS) if name.endswith(("single", "fsdp", "zero3"))])
def test_quantised_weights_are_as_small_as_stock_ones_and_sharded(name, runs, stock):
    whole = sum(each.nbytes for each in stock(name)[0].parameters())
    placement = read_json(runs / name / "placement.json")
    for entry in placement:
        assert entry["parameter_bytes"] == pytest.approx(whole / len(placement), rel=0.02)


def test_quantised_weights_are_sharded_in_bf16_too(runs):
    (whole,), shards = (read_json(runs / f"qlora_bf16-{each}/placement.json") for each in ("single", "fsdp"))
    assert [entry["parameter_bytes"] for entry in shards] == pytest.approx([whole["parameter_bytes"] / 2] * 2, rel=0.02)


def test_quantised_dora_starts_as_the_quantised_model(runs):
    assert metrics(runs / "qdora-single")[0]["loss"] == pytest.approx(
        metrics(runs / "qlora-single")[0]["loss"], abs=1e-4
    )
    assert curve(runs / "qdora-zero3") == pytest.approx(curve(runs / "qdora-single"), abs=1e-4)


@pytest.mark.parametrize("name", named("int8"))
def test_int8_matches_stock_peft(name, runs, stock):
    """Not exactly: which columns count as outliers depends on what else is in a batch."""
    assert curve(runs / name, "loss") == pytest.approx(curve(stock(name)[1], "loss"), rel=0.002)
    assert curve(runs / name, "grad_norm") == pytest.approx(curve(stock(name)[1], "grad_norm"), rel=0.05)


@pytest.mark.parametrize("name", named("full"))
def test_settings_that_must_not_change_the_result(name, runs, full):
    assert curve(runs / name) == pytest.approx(curve(full), abs=1e-4)


@pytest.mark.parametrize("name", named("bf16", "bf16_pure", "8bit", "paged"))
def test_lower_precision_stays_close(name, runs, full):
    assert curve(runs / name, "loss") == pytest.approx(curve(full, "loss"), rel=0.01)
    assert curve(runs / name, "grad_norm") == pytest.approx(curve(full, "grad_norm"), rel=0.1)
    assert curve(runs / name, "loss") != pytest.approx(curve(full, "loss"), abs=1e-5), "it must really be rounded"


@pytest.mark.parametrize("name", named("qlora_bf16"))
def test_qlora_in_bf16_stays_close(name, runs, stock):
    assert curve(runs / name, "loss") == pytest.approx(curve(stock("qlora")[1], "loss"), rel=0.01)


@pytest.mark.parametrize("name", named("fp16"))
def test_fp16_scales_the_loss_and_counts_skipped_steps(name, runs, full):
    lines, scale = metrics(runs / name), 2.0**16
    for line in lines:
        scale /= 2 if line["skipped"] else 1
        assert line["loss_scale"] == scale
        assert (line["grad_norm"] is None) == line["skipped"]
    counters = read_json(runs / name / "checkpoints/step-6/checkpoint.json")["counters"]
    assert counters["updates"] == sum(not line["skipped"] for line in lines) > 0
    unbroken = next((index for index, line in enumerate(lines) if line["skipped"]), 5) + 1
    assert curve(lines[:unbroken], "loss") == pytest.approx(curve(full[:unbroken], "loss"), rel=0.002)
    assert all(math.isfinite(line["loss"]) for line in lines)


@pytest.mark.parametrize("name", named(*OTHER_MODELS))
def test_other_architectures_on_each_strategy(name, runs, stock):
    assert curve(runs / name) == pytest.approx(curve(stock(name)[1]), abs=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "lora-zero3",
        "dora-fsdp",
        "qlora-fsdp",
        "qdora-single",
        "also_train-fsdp",
        "gpt2-ddp",
        "gemma2-fsdp",
        "mixtral-zero3",
    ],
)
@pytest.mark.parametrize("step", [3, 6])
def test_export_gives_the_trained_model_to_stock_transformers(name, step, runs, world, tmp_path):
    call("export", runs / name, "--checkpoint", step, "--out", tmp_path / "merged")
    assert not (tmp_path / "merged/adapter_config.json").exists()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", attn_implementation="eager")
    assert held_out_loss(merged, world) == pytest.approx(metrics(runs / name)[step - 1]["eval_loss"], abs=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged")("tea")["input_ids"][0] == tiny.BOS


def test_export_of_int8_is_close_to_the_trained_model(runs, world, tmp_path):
    call("export", runs / "int8-fsdp", "--out", tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    # Training also rounds the activations, which merged weights cannot.
    assert held_out_loss(merged, world) == pytest.approx(metrics(runs / "int8-fsdp")[-1]["eval_loss"], rel=0.005)


@pytest.mark.parametrize("name", named("8bit", "paged"))
def test_8bit_adamw_keeps_the_embeddings_state_in_32_bits(name, runs):
    """As transformers' Trainer does. The head is as large, and is quantised."""
    entries = dcp.FileSystemReader(runs / name / "checkpoints/step-6").read_metadata().state_dict_metadata
    moments = [entry for key, entry in entries.items() if key.endswith(".state1") and entry.size.numel() >= 2048]
    exact = [entry.size.numel() for entry in moments if entry.properties.dtype == torch.float32]
    embeddings = tiny.SHAPE["vocab_size"] * tiny.SHAPE["hidden_size"]
    assert sum(exact) >= embeddings
    assert name.endswith("hsdp") or any(entry.properties.dtype == torch.uint8 for entry in moments)
