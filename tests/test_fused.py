"""Fused kernels against stock models. torch traces each function for real, and runs the graph without a compiler."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from test_packing_and_chunked_loss import assert_same_gradients, padded, sequences, stock
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers.models.llama import modeling_llama

from launcher.data.batch import collate
from launcher.kernels import fused
from launcher.kernels.attention import Segments, packed_attention
from launcher.kernels.fused import attention, base, norms, rope
from launcher.models import adapters
from launcher.spec.schema import Lora
from launcher.tasks.causal_lm.model import LanguageModel
from launcher.transforms import Transforms
from launcher.transforms.base import Settings

from support.commands import plan

CPU = torch.device("cpu")
ON_A_CPU = ["norms", "RoPE", "gated MLP", "LoRA", "loss"]


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=(counter := CompileCounterWithBackend("eager")))
    )
    torch.compiler.reset()
    yield counter
    base._compile.cache_clear()


def loss_of(model, lengths=None):
    batch = collate(sequences(lengths, [1] * len(lengths)) if lengths else sequences(), packed=True)
    return model.next_token_loss(batch, 0)["loss"] / len(batch["targets"])


def with_fusions(policy):
    model = LanguageModel(policy, None, packed=True, chunked=True)
    model.adapted = adapters.lora_layers(policy)
    model.fusions = fused.attach(model, ON_A_CPU)
    return model


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3"])
def test_fused_gradients_equal_the_stock_models(kind, request):
    counter = request.getfixturevalue("graphs") if kind == "llama" else None
    model, theirs = with_fusions(ours := stock(kind)), stock(kind)
    faults = {name: fusion.prove(CPU, torch.float32, timed=False) for name, fusion in model.fusions.items()}
    assert faults == dict.fromkeys(["norms", "RoPE", "gated MLP", "loss"])
    (loss := loss_of(model)).backward()
    (expected := theirs(**padded()).loss).backward()
    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=0)
    assert_same_gradients(ours, theirs)
    if counter:
        compiled = counter.frame_count
        loss_of(model, [77, 3]).backward()
        assert counter.frame_count == compiled >= 8, "one each way, and none for a new length"


def test_fused_rope_runs_in_its_own_model_and_no_other(monkeypatch):
    """Not even in the middle of a pass, which is when a generator in another thread would look."""
    model, other, stock_function = with_fusions(stock("llama")), stock("llama"), modeling_llama.apply_rotary_pos_emb
    model.fusions["RoPE"].on, calls, seen = True, [], []
    monkeypatch.setattr(rope._Rotated, "apply", lambda *arguments: calls.append(1) or stock_function(*arguments[:4]))

    def look(*_):
        seen.append(modeling_llama.apply_rotary_pos_emb)
        other(**padded())

    model.policy.model.layers[0].self_attn.o_proj.register_forward_hook(look)
    loss_of(model)
    assert (len(calls), seen) == (2, [stock_function])


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_fused_lora_equals_stock_peft(dropout):
    found = []
    for is_ours in (True, False):
        policy = stock("qwen2")
        if is_ours:
            adapters.add_adapters(policy, Lora(r=4, alpha=8.0, dropout=dropout))
            assert with_fusions(policy).fusions["LoRA"].prove(CPU, torch.float32, timed=False) is None
        else:
            get_peft_model(policy, LoraConfig(r=4, lora_alpha=8, lora_dropout=dropout, target_modules="all-linear"))
        torch.manual_seed(1)
        trained = [torch.nn.init.normal_(each, std=0.1) for each in policy.parameters() if each.requires_grad]
        policy.config._attn_implementation = "eager"
        found.append(torch.autograd.grad(policy.train()(**padded()).loss, trained))
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-4)


def test_a_fusion_that_differs_fails_or_is_slower_is_left_out(monkeypatch):
    fusion, backward = with_fusions(stock("llama")).fusions["norms"], norms._backward
    prove = partial(fusion.prove, CPU, torch.float32)
    monkeypatch.setattr(base, "device_seconds", lambda trial, device: trial() and (2.0 if fusion.on else 1.0))
    assert (prove(timed=True), fusion.on) == ("it takes 2.00 times as long as the plain path", False)
    monkeypatch.setattr(norms, "_backward", lambda *arguments: [each * 1.1 for each in backward(*arguments)])
    assert (prove(timed=False), fusion.on) == ("it differs from the plain path by 10.0%", False)
    monkeypatch.setattr(norms, "_backward", None)
    assert "it fails with" in prove(timed=False)


@torch.no_grad()
def test_flex_attention_has_the_plain_paths_windows_caps_and_sinks(graphs, monkeypatch):
    """torch has no backward pass for it on a CPU."""
    monkeypatch.setattr(attention, "_kernels", lambda: (create_block_mask, flex_attention))
    (fusion := attention.Attention()).on, fusion.sizes = True, [16]
    states, lengths = [torch.randn(1, heads, 70, 16) for heads in (4, 2, 2)], [40, 1, 29]
    options = {"sliding_window": 7, "softcap": 1.5, "s_aux": torch.randn(4)}
    flex, plain = (
        packed_attention(None, *states, None, segments=Segments(lengths, (), CPU, fused=each), **options)[0]
        for each in (fusion, None)
    )
    torch.testing.assert_close(flex, plain, atol=1e-5, rtol=0)


def test_checkpointed_blocks_are_compiled_into_graphs_that_serve_every_length(graphs):
    model, plain = (LanguageModel(stock("llama"), None, packed=True, chunked=True) for _ in range(2))
    Transforms(Settings(CPU, torch.float32, compile=True, checkpointed_blocks=2)).apply(model)
    counts = []
    for lengths in ([9, 14], [21], [77, 3]):
        for each in (model, plain):
            loss_of(each, lengths).backward()
        counts.append(graphs.frame_count)
    assert_same_gradients(model, plain)
    assert counts[0] == counts[-1] >= 2, "before attention, and after it"


def test_what_a_plan_fuses(world):
    def planned(*arguments):
        return plan(*world.basics, *arguments)["fused"]

    assert planned("hardware=1gpu") == ON_A_CPU
    assert planned("hardware=cpu") == ["LoRA"]
    assert planned("hardware=1gpu", "speed.compile=true") == ["loss"]
    assert planned("hardware=1gpu", "speed.fused=false") == []
