"""Multimodal checkpoints, hybrids and checkpoints that are stored quantised, against stock transformers."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, BitsAndBytesConfig

from benchmarks import architectures
from launcher.check import reference, tiny
from launcher.errors import Refusal
from launcher.models.blocks import find_blocks
from launcher.models.config import read_config
from launcher.models.experts import take_over
from launcher.models.loading.deferred import materialise
from launcher.models.loading.load import load_mapped
from launcher.models.quantize import QuantizedExperts, quantize_block
from launcher.models.stored_formats import KEPT
from launcher.tasks.causal_lm.probe import Faults

from support.commands import call, curve, metrics, plan, read_json
from support.models import GATED_DELTA, on, save_multimodal, train_all
from support.sweep import in_sweep, sampled

slow = pytest.mark.slow
RUNS = {
    "mistral3-lora": on("fsdp"),
    "mistral3-full": on("ddp"),
    "qwen3_vl-lora": on("zero3"),
    "qwen3_5-lora": [*on("zero3"), "memory.activation_checkpointing=true"],
    "qwen3_5-full": on("fsdp"),
}
RUNS = {name: RUNS[name] for name in sampled(RUNS, ["mistral3-lora", "qwen3_vl-lora", "qwen3_5-full"])}


@pytest.fixture(scope="module")
def runs(once, world):
    def make(folder):
        for kind in {name.partition("-")[0] for name in RUNS}:
            save_multimodal(folder / kind, kind)
        cases = {
            name: [
                *world.arguments,
                f"model.name={folder / name.partition('-')[0]}",
                f"method={name.partition('-')[2]}",
                *layout,
            ]
            for name, layout in RUNS.items()
        }
        train_all(folder, cases)

    return once("multimodal", make)


def is_text(name):
    return "language_model" in name or "lm_head" in name


@slow
@pytest.mark.parametrize("name", RUNS)
def test_multimodal_checkpoint_trains_as_the_stock_one_and_exports_whole(name, runs, world):
    (kind, method), tokenizer = name.split("-"), AutoTokenizer.from_pretrained(world.model)
    model = AutoModelForImageTextToText.from_pretrained(runs / kind, attn_implementation="eager")
    towers = {key: each.clone() for key, each in model.state_dict().items() if not is_text(key)}
    text_bytes = sum(each.nbytes for key, each in model.named_parameters() if is_text(key))
    for key, each in model.named_parameters():
        each.requires_grad_(is_text(key))
    if method == "lora":
        torch.manual_seed(0)
        linear = [
            key for key, each in model.named_modules() if type(each) is torch.nn.Linear and "language_model" in key
        ]
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=linear))
    expected = reference.train(
        model, lambda index: model(**reference.padded(tokenizer, reference.step_rows(world.rows, index))).loss
    )
    assert curve(runs / name) == pytest.approx(curve(expected), abs=1e-4, rel=1e-5)
    assert read_json(runs / name / "plan.json")["packing"]
    if name == "mistral3-full":
        assert read_json(runs / name / "placement.json")[0]["parameter_bytes"] == text_bytes

    call("export", runs / name, "--out", "merged")
    assert read_json("merged/config.json")["architectures"] == read_json(runs / kind / "config.json")["architectures"]
    assert read_json("merged/preprocessor_config.json") == {"size": 7}
    merged = AutoModelForImageTextToText.from_pretrained("merged")
    torch.testing.assert_close({key: merged.state_dict()[key] for key in towers}, towers, atol=0, rtol=0)
    loss = merged(**reference.padded(tokenizer, world.held_out)).loss.item()
    assert loss == pytest.approx(metrics(runs / name)[-1]["eval_loss"], abs=1e-4)


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_next", "nemotron_h", "granitemoehybrid"])
def test_hybrids_join_their_examples(kind, tmp_path):
    assert architectures.judge(kind, tmp_path) == ("Packed, chunked loss", "")


def test_an_adapter_on_mambas_output_is_not_skipped_by_the_fused_kernel(tmp_path, monkeypatch):
    """The stand-in uses the bare weight, as mamba-ssm's kernel does."""
    kind = "granitemoehybrid"
    architectures.save_small(kind, architectures.small_config(kind, architectures.choices(kind)[0]), tmp_path)
    monkeypatch.setattr(
        f"transformers.models.{kind}.modeling_{kind}.mamba2_split_conv1d_scan_combined",
        lambda states, *_, outproj_weight, **__: states[..., : outproj_weight.shape[1]] @ outproj_weight.T,
    )
    _, gradients, _ = architectures.own_pass(tmp_path, {"method": "lora"})
    assert gradients["model.layers.0.mamba.out_proj.lora_B.default.weight"].any()


def test_the_sweep_notices_a_wrong_path(tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.tasks.causal_lm.workload.probe", lambda *_: Faults(None, None, None, None))
    monkeypatch.setattr("launcher.tasks.causal_lm.model.find_mixers", lambda _: [])
    assert architectures.judge("lfm2", tmp_path)[0] == architectures.WRONG


def test_plan_names_the_missing_kernels_on_a_gpu():
    tiny.config("qwen3_5_text", **GATED_DELTA).save_pretrained("model")
    on_gpu, on_cpu = (plan("model.name=model", f"hardware={each}", "data.max_length=64") for each in ("1gpu", "cpu"))
    assert "pip install --no-build-isolation causal-conv1d flash-linear-attention" in " ".join(on_gpu["warnings"])
    assert on_cpu["warnings"] == []


def test_quantised_weights_that_the_config_does_not_own_up_to_are_refused(tmp_path):
    fp8_by_row(folder := tmp_path / "model")
    (folder / "config.json").write_bytes(Path("plain/config.json").read_bytes())
    with pytest.raises(Refusal, match="does not say how that was quantised"):
        load_mapped(folder, read_config(folder, False), torch.float32, False)


def rewritten(folder, settings, change):
    """`change` gives the tensors that stand for one in the file, and the values that they mean."""
    stored, meant = {}, load_file(folder / "model.safetensors")
    for name, weight in list(meant.items()):
        parts, meant[name] = change(name, weight) or ({name: weight.clone()}, weight)
        stored |= parts
    plain = Path("plain")
    plain.mkdir()
    (plain / "config.json").write_bytes((folder / "config.json").read_bytes())
    save_file(meant, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, folder / "new.safetensors", {"format": "pt"})
    (folder / "new.safetensors").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(read_json(folder / "config.json") | {"quantization_config": settings})
    )
    return reference.load(plain).state_dict()


def fp8(folder):
    """Experts that are stored apart, with blocks that do not divide their matrices."""

    def change(name, weight):
        if name.endswith("proj.weight"):
            values, scales = (
                (weight * 100).to(torch.float8_e4m3fn),
                torch.rand(-(-len(weight) // 20), -(-weight.shape[1] // 12)) / 50,
            )
            spread = torch.kron(scales, torch.ones(20, 12))[: len(weight), : weight.shape[1]]
            return {name: values, f"{name}_scale_inv": scales}, values.float() * spread

    tiny.save_model(folder, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
    return rewritten(folder, {"quant_method": "fp8", "weight_block_size": [20, 12]}, change)


def fp8_by_row(folder):
    def change(name, weight):
        if name.endswith("proj.weight"):
            values, scales = (weight * 100).to(torch.float8_e4m3fn), torch.rand(len(weight), 1) / 50
            return {name: values, f"{name}_scale": scales}, values.float() * scales

    settings = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"a": {"weights": {}}},
    }
    return rewritten(tiny.save_model(folder), settings, change)


def mxfp4(folder):
    """By the OCP's definition: two E2M1 codes a byte, the low one first, and a power of two for each 32."""
    numbers = torch.tensor([sign * each for sign in (1, -1) for each in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])

    def change(name, weight):
        if weight.ndim == 3:
            codes = torch.randint(16, (len(weight), weight.shape[2], weight.shape[1] // 32, 32))
            powers = torch.randint(-6, -3, codes.shape[:-1])
            parts = {"blocks": codes[..., 0::2] + 16 * codes[..., 1::2], "scales": powers + 127}
            meant = (numbers[codes] * 2.0 ** powers[..., None]).flatten(2).mT.contiguous()
            return {f"{name}_{part}": each.to(torch.uint8) for part, each in parts.items()}, meant

    tiny.save_model(folder, "gpt_oss", num_local_experts=4, intermediate_size=64, head_dim=8)
    return rewritten(folder, {"quant_method": "mxfp4"}, change)


def bitsandbytes(**settings):
    def make(folder):
        model = reference.load(
            tiny.save_model(Path("plain")), quantization_config=BitsAndBytesConfig(**settings), device_map={"": "cpu"}
        )
        model.save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return {name: each.float() for name, each in model.dequantize(torch.float32).state_dict().items()}

    return make


FORMATS = {
    "FP8": fp8,
    "FP8 by row": fp8_by_row,
    "MXFP4": mxfp4,
    "bitsandbytes NF4": bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "bitsandbytes int8": bitsandbytes(load_in_8bit=True),
}


@pytest.mark.parametrize("name", FORMATS)
def test_quantised_checkpoint_is_converted_and_the_plan_says_so(name, tmp_path):
    meant = FORMATS[name](folder := tmp_path / "model")
    model = load_mapped(folder, read_config(folder, False), torch.float32, False)
    materialise(model.parameters())
    torch.testing.assert_close(model.state_dict(), meant, atol=1e-6, rtol=1e-6)
    told = " ".join(plan(f"model.name={folder}", "hardware=cpu", "method=qlora", "data.max_length=64")["assumptions"])
    assert f"stored in {name.split()[0]}" in told
    assert ("held in NF4" if name.startswith("bitsandbytes") else "are held so") in told


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["FP8", "FP8 by row", "MXFP4"])
def test_qlora_holds_the_very_values_that_are_stored_in_as_many_bits(name, dtype, tmp_path):
    meant, kind = FORMATS[name](folder := tmp_path / "model"), KEPT[name.split()[0]]
    model = load_mapped(folder, read_config(folder, False), dtype, False).requires_grad_(False)
    take_over(model)
    for block in find_blocks(model).values():
        quantize_block(block, kind, dtype, torch.device("cpu"), as_bytes=False)
    held = {key: each for key, each in model.named_modules() if isinstance(each, kind | QuantizedExperts)}
    packed = [key for key in meant if key.endswith("_proj") or (name != "MXFP4" and key.endswith("proj.weight"))]
    for key in packed:
        layer, wanted = held[key.removesuffix(".weight")], meant[key].mT if name == "MXFP4" else meant[key]
        assert torch.equal(layer.weight, wanted.to(dtype))
        assert sum(each.nbytes for each in layer.parameters()) == wanted.numel() * (17 / 32 if name == "MXFP4" else 1)
    assert packed


@slow
@pytest.mark.parametrize(
    "setting", ["method=qlora strategy=fsdp", in_sweep("method=qlora strategy=zero3"), in_sweep("method=lora")]
)
def test_quantised_checkpoint_trains_on_its_own_values_and_exports_unquantised(setting, world, tmp_path):
    mxfp4(tmp_path / "model")
    train_all(tmp_path, {"run": [*world.arguments, f"model.name={tmp_path / 'model'}", *on("fsdp"), *setting.split()]})
    expected = reference.train(
        model := reference.load(Path("plain"), {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}),
        lambda index: model(**reference.padded(tiny.tokenizer(), reference.step_rows(world.rows, index))).loss,
    )
    assert curve(Path("run")) == pytest.approx(curve(expected), abs=1e-4)
    call("export", "run", "--out", "merged")
    assert "quantization_config" not in read_json("merged/config.json")
    loss = reference.load(Path("merged"))(**reference.padded(tiny.tokenizer(), world.held_out)).loss.item()
    assert loss == pytest.approx(metrics("run")[-1]["eval_loss"], abs=1e-4)


@slow
@pytest.mark.parametrize(
    ("name", "method", "told"),
    [
        ("bitsandbytes NF4", "qlora", "mean gap"),
        in_sweep("bitsandbytes int8", "lora", "mean gap"),
        in_sweep("MXFP4", "qlora", "mean gap"),
        in_sweep("MXFP4", "qlora model.as_stored=false", "mean gap"),
        ("FP8", "qlora", "It was not compared"),  # its blocks do not divide its matrices
        in_sweep("FP8 by row", "lora", "It was not compared"),
    ],
)
def test_an_adapter_on_a_quantised_checkpoint_is_proved_or_says_that_it_is_not(name, method, told, world, tmp_path):
    FORMATS[name](tmp_path / "model")
    job = [
        *world.arguments,
        f"model.name={tmp_path / 'model'}",
        *f"method={method}".split(),
        "train.steps=2",
        *on("single"),
    ]
    train_all(tmp_path, {"run": job})
    trained = metrics("run")[-1]["eval_loss"]
    assert told in Path("run/model/README.md").read_text()
    call("export", "run", "--out", "merged")
    loss = reference.load(Path("merged"))(**reference.padded(tiny.tokenizer(), world.held_out)).loss.item()
    assert loss == pytest.approx(trained, abs=1e-4)
