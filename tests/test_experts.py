"""Mixtures of experts: adapted, quantised and sharded, against stock peft and transformers."""

import copy
import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.models import experts, quantize
from launcher.models.blocks import find_blocks
from launcher.models.config import read_config
from launcher.models.loading.load import load_mapped
from launcher.models.loading.place import Placement
from launcher.models.quantize import Int8Linear, Nf4Linear
from launcher.transforms import Transforms
from launcher.transforms.base import Settings

from support.commands import call, curve, metrics, plan, refused, write_only
from support.models import on, train_all
from support.sweep import sampled

slow = pytest.mark.slow
# Sixteen experts and one choice a token, so that a rank with little to do leaves most of them without a token.
SHAPES = {
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 1, "moe_intermediate_size": 24, "head_dim": 8},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 51, "head_dim": 8},
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PEFT = {"target_modules": ATTENTION, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
RUNS = [
    *(f"qwen3_moe-{method}-{each}" for method in ("lora", "qlora") for each in ("single", "ddp", "fsdp", "zero3")),
    *("gpt_oss-lora-fsdp", "gpt_oss-qlora-zero3"),
]
RUNS = sampled(
    RUNS,
    [
        "qwen3_moe-lora-zero3",
        "qwen3_moe-lora-fsdp",
        "qwen3_moe-lora-ddp",
        "qwen3_moe-qlora-zero3",
        "qwen3_moe-qlora-fsdp",
        "gpt_oss-qlora-zero3",
    ],
)


def save_models(folder):
    for kind, shape in SHAPES.items():
        tiny.save_model(folder / kind, kind, **shape)


@pytest.fixture(scope="module")
def models(once):
    return once("expert models", save_models)


@pytest.fixture(scope="module")
def runs(once, world, models):
    def arguments(name):
        kind, method, strategy = name.split("-")
        checkpoints = f"memory.activation_checkpointing={strategy == 'fsdp'}"
        return [
            *world.arguments,
            f"model.name={models / kind}",
            f"method={method}",
            "lora.experts=true",
            checkpoints,
            *on(strategy),
        ]

    return once("experts", lambda folder: train_all(folder, {name: arguments(name) for name in RUNS}))


def base(models, name):
    """Under QLoRA, with its blocks' matrices rounded as bitsandbytes rounds them."""
    kind, method, _ = name.split("-")
    model = reference.load(models / kind, experts_implementation="eager")
    for key, weight in model.named_parameters() if method == "qlora" else ():
        if key.endswith(("_proj.weight", "_proj")):
            is_transposed = kind != "qwen3_moe" and weight.ndim == 3
            matrix = (weight.mT if is_transposed else weight).detach().contiguous()
            rounded = dequantize_4bit(
                *quantize_4bit(matrix.flatten(0, -2), blocksize=64, quant_type="nf4", compress_statistics=True)
            ).view(matrix.shape)
            weight.data = (rounded.mT if is_transposed else rounded).contiguous()
    return model


@pytest.fixture(scope="module")
def stock(world, models):
    tokenizer = AutoTokenizer.from_pretrained(world.model)

    @cache
    def trained(kind_and_method):
        model = base(models, f"{kind_and_method}-")
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, **PEFT))
        return model, reference.train(
            model, lambda index: model(**reference.padded(tokenizer, reference.step_rows(world.rows, index))).loss
        )

    return lambda name: trained(name.rpartition("-")[0])


@torch.no_grad()
def held_out_loss(model, world):
    return model(**reference.padded(AutoTokenizer.from_pretrained(world.model), world.held_out)).loss.item()


@slow
@pytest.mark.parametrize("name", RUNS)
def test_expert_adapters_match_stock_peft_and_load_there(name, runs, stock, models, world):
    model, expected = stock(name)
    assert curve(runs / name) == pytest.approx(curve(expected), abs=1e-4)
    loaded = PeftModel.from_pretrained(base(models, name), runs / name / "model")
    assert held_out_loss(loaded, world) == pytest.approx(held_out_loss(model, world), abs=1e-4)


@slow
@pytest.mark.parametrize("name", ["qwen3_moe-lora-zero3", "qwen3_moe-qlora-fsdp", "gpt_oss-qlora-zero3"])
def test_export_is_base_plus_adapter(name, runs, models):
    call("export", runs / name, "--out", "merged")
    wanted = PeftModel.from_pretrained(base(models, name), runs / name / "model").merge_and_unload()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("merged").state_dict(), wanted.state_dict())
    assert "launch" not in Path("merged/config.json").read_text()
    assert call("sample", runs / name, "tea", "--max-tokens", "3").code == 0


@slow
def test_resume_on_another_layout_and_start_from_the_adapter(runs, world, models):
    moves = {"qwen3_moe-lora-fsdp": "zero3", "qwen3_moe-qlora-zero3": "ddp"}
    for name, strategy in moves.items():
        shutil.copytree(runs / name, name, ignore=shutil.ignore_patterns("step-6", "model", "status.json"))
        write_only("resume", name, f"strategy={strategy}")
    start = [f"model.name={models / 'qwen3_moe'}", f"model.adapter={runs / 'qwen3_moe-lora-ddp'}", "kl.beta=0.1"]
    write_only(*world.arguments, *start, *on("ddp"), "train.steps=1", "output_dir=next")
    run_together([Path(name) for name in (*moves, "next")])
    for name in moves:
        assert "Going on from step 3" in Path(name, "events.jsonl").read_text()
        assert curve(Path(name)) == pytest.approx(curve(runs / name), abs=1e-4)
    (first,) = metrics("next")
    assert first["eval_loss_before"] == pytest.approx(metrics(runs / "qwen3_moe-lora-ddp")[-1]["eval_loss"], abs=1e-4)


@slow
def test_balance_is_that_of_the_whole_step_on_any_layout(runs, models, world):
    batch = reference.padded(AutoTokenizer.from_pretrained(world.model), reference.step_rows(world.rows, 0))
    routed = reference.load(models / "qwen3_moe")(**batch, output_router_logits=True).router_logits
    real = batch["attention_mask"].flatten().bool()
    counts = np.array([np.bincount(logits[real].argmax(dim=1), minlength=16) for logits in routed])
    for name in (name for name in RUNS if name.startswith("qwen3_moe-lora")):
        lines = metrics(runs / name)
        assert lines[0]["expert_imbalance"] == pytest.approx((counts.max(axis=1) / counts.mean(axis=1)).mean())
        assert lines[0]["idle_experts"] == pytest.approx((counts == 0).mean())
        assert lines[2]["idle_experts"] > 0, "so that the other tests cover experts that get no token"


@slow
def test_router_loss_counts_under_dpo(world, models):
    """At the start the policy is the reference, so DPO's own loss is log 2."""
    settings = [f"model.name={models / 'qwen3_moe'}", "objective=dpo", "model.router_loss=true", "hardware=cpu"]
    train_all(Path(), {"run": [*world.basics, *settings, "eval.size=0", "data.limit=1", "train.steps=1"]})
    tokenizer, model = AutoTokenizer.from_pretrained(world.model), reference.load(models / "qwen3_moe")
    pair = [{"prompt": world.rows[0]["prompt"], "response": world.rows[0][side]} for side in ("chosen", "rejected")]
    balance = model(**reference.padded(tokenizer, pair), output_router_logits=True).aux_loss.item()
    assert metrics("run")[0]["loss"] == pytest.approx(np.log(2) + model.config.router_aux_loss_coef * balance, abs=1e-5)


@slow
@pytest.mark.sweep
def test_routers_that_want_fp32_keep_it_in_bf16(world):
    shapes = {
        "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16},
        "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8},
    }
    for kind, shape in shapes.items():
        model = reference.load(tiny.save_model(Path(kind), kind, **shape))
        for name, each in model.state_dict().items():
            if "correction_bias" in name:
                each.copy_(40 + torch.rand_like(each) / 10)  # all one value in bf16
        model.save_pretrained(kind)
    runs = {
        "ernie-lora": ["model.name=ernie4_5_moe", *on("fsdp")],
        "ernie-full": ["model.name=ernie4_5_moe", "method=full", *on("ddp")],
        "glm-lora": ["model.name=glm4_moe", *on("zero3")],
        "glm-full": ["model.name=glm4_moe", "method=full", *on("zero3")],
    }
    train_all(
        Path(), {name: [*world.arguments, *each, "precision=bf16", "train.steps=1"] for name, each in runs.items()}
    )
    batch = reference.padded(AutoTokenizer.from_pretrained(world.model), reference.step_rows(world.rows, 0))
    for name, (chosen, *_) in runs.items():
        model = reference.load(Path(chosen.partition("=")[2]))
        assert metrics(name)[0]["loss"] == pytest.approx(model(**batch).loss.item(), rel=0.005)
        call("export", name, "--out", f"{name}-merged")
        merged = reference.load(Path(f"{name}-merged")).state_dict()
        assert {
            torch.equal(merged[key], each) for key, each in model.state_dict().items() if "correction_bias" in key
        } == {True}


def test_experts_are_fused_and_quantised_a_block_at_a_time(models):
    folder = models / "qwen3_moe"
    assert b"experts.15.up_proj" in (folder / "model.safetensors").read_bytes(), "stored apart, as on the hub"
    model = load_mapped(folder, read_config(folder, False), torch.float32, False).requires_grad_(False)
    first, second = experts.take_over(model)
    held = []

    def note(*_):
        held.append([sum(each.untyped_storage().nbytes() for each in one.parameters()) for one in (first, second)])

    note()
    quantizing = Transforms(Settings(torch.device("cpu"), torch.float32, quantized=Nf4Linear))
    Placement(torch.device("cpu"), torch.float32, torch.float32, quantizing.convert).apply(
        model, list(find_blocks(model).values()), note
    )
    packed = 16 * 3 * 24 * 32 // 2
    assert held == [[8, 8], [packed, 8], [packed, packed], [packed, packed]]


@pytest.mark.parametrize("kind", [Nf4Linear, Int8Linear])
@pytest.mark.parametrize("size", [(40, 96), (7, 9)])
def test_experts_that_are_decoded_in_groups_give_what_they_do_whole(kind, size, monkeypatch):
    """The groups begin inside the blocks of NF4's scales, or of its weights. The first has no token."""
    torch.manual_seed(0)
    hidden, inner = size
    shape = {"num_experts": 16, "num_experts_per_tok": 2, "hidden_size": hidden, "moe_intermediate_size": inner}
    stock = AutoModelForCausalLM.from_config(tiny.config("qwen3_moe", **shape), experts_implementation="eager")
    ours = copy.deepcopy(stock).requires_grad_(False)
    layer, plain = experts.take_over(ours)[0], stock.model.layers[0].mlp.experts
    monkeypatch.setattr(quantize, "MOST_ELEMENTS", 22 * hidden * inner)
    monkeypatch.setattr(quantize, "DECODED_ELEMENTS", 6 * hidden * inner)
    quantize.quantize_block(ours.model.layers[0].mlp, kind, torch.float32, torch.device("cpu"), False)
    assert list(map(len, layer.gate_up_proj.groups())) == [3, 3, 3, 2, 3, 2]
    plain.gate_up_proj.data, plain.down_proj.data = layer.gate_up_proj.weight, layer.down_proj.weight
    x, chosen = torch.randn(30, hidden, requires_grad=True), torch.rand(30, 13).argsort()[:, :2] + 3
    outputs = [each(x, chosen, torch.full((30, 2), 0.5)) for each in (layer, plain)]
    gradients = [torch.autograd.grad(each.square().sum(), x)[0] for each in outputs]
    torch.testing.assert_close([outputs[0], gradients[0]], [outputs[1], gradients[1]], atol=1e-4, rtol=1e-4)


@slow
def test_llama_4s_experts_are_quantised(world):
    shape = {"num_local_experts": 4, "intermediate_size": 48, "intermediate_size_mlp": 48, "head_dim": 8}
    tiny.save_model(Path("llama4_text"), "llama4_text", **shape)
    train_all(Path(), {"run": [*world.arguments, "model.name=llama4_text", "method=qlora", *on("single")]})
    model = base(Path(), "llama4_text-qlora-")
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=r".*\.\w+_proj"))
    expected = reference.train(
        model, lambda index: model(**reference.padded(tiny.tokenizer(), reference.step_rows(world.rows, index))).loss
    )
    assert curve(Path("run")) == pytest.approx(curve(expected), abs=1e-4)
    assert "would not load" in refused("plan", "model.name=llama4_text", "lora.experts=true")


def test_bare_names_of_shared_experts_leave_the_fused_ones_alone():
    """peft would read gate_proj as the routed experts' too."""
    shape = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 16,
    }
    tiny.config("qwen2_moe", **shape).save_pretrained("model")
    planned = plan("model.name=model", "hardware=cpu", "lora.r=1", "lora.targets=gate_proj,up_proj,down_proj")
    assert planned["model"]["trainable"] == 2 * 3 * (32 + 16)


@pytest.mark.parametrize("recipe", ["qlora_qwen3_30b_a3b", "qlora_gpt_oss_20b"])
def test_recipe_fits_one_rtx_4090_and_32_gib_of_ram(recipe):
    planned = plan(f"recipe={recipe}", "hardware=1gpu", "hardware.gpu_model=rtx_4090", "hardware.host_ram_gib=32")
    assert (planned["offload"], planned["model"]["smallest_micro_batch"]) == ("none", 2048)
    assert "cannot be traced" not in json.dumps(planned["warnings"])
    assert planned["ranks"][0]["parts"]["weights"] > planned["model"]["parameters"] / 2


def test_refusals(models, world):
    assert "has no fused experts" in refused("plan", *world.basics, "lora.experts=true")
    assert "DoRA or dropout" in refused(
        "plan", f"model.name={models / 'gpt_oss'}", "lora.experts=true", "lora.dora=true"
    )
    told = refused("plan", "recipe=qlora_qwen3_30b_a3b", "hardware=1gpu", "offload=none", "lora.experts=stock")
    assert "are not quantised" in told
