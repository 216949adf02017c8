"""Packing and the chunked loss against stock models, padded and with their own loss."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.nn import attention as torch_attention
from torch.nn import functional
from transformers import AutoModelForCausalLM

from launcher.check import tiny
from launcher.data.batch import collate
from launcher.data.examples import Tokens
from launcher.kernels import attention, attention_choice, banded, chunked_loss
from launcher.models.config import for_training
from launcher.plan.estimate.allocations import AllocationCounter
from launcher.spec.schema import Model, Spec
from launcher.tasks.causal_lm.model import LanguageModel
from launcher.tasks.causal_lm.probe import probe

from support.commands import plan, refused

LENGTHS, PROMPTS = (19, 3, 12, 19), (4, 1, 11, 1)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "_CHUNK_LOGITS", 0)
    monkeypatch.setattr(chunked_loss, "_FEWEST_ROWS", 7)
    monkeypatch.setattr(banded, "QUERY_BLOCK", 8)


def sequences(lengths=LENGTHS, prompts=PROMPTS):
    chance = np.random.RandomState(0)
    return [
        Tokens(chance.randint(3, 259, n).astype(np.int32), np.arange(n) >= p)
        for n, p in zip(lengths, prompts, strict=True)
    ]


def stock(kind, seed=0, **changes):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(
        for_training(tiny.config(kind, **changes), Model()), attn_implementation="eager"
    )


def padded():
    ids, labels = torch.zeros(4, 19, dtype=torch.long), torch.full((4, 19), -100)
    for row, (sequence, prompt) in enumerate(zip(sequences(), PROMPTS, strict=True)):
        ids[row, : len(sequence.ids)] = torch.tensor(sequence.ids)
        labels[row, prompt : len(sequence.ids)] = ids[row, prompt : len(sequence.ids)]
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def assert_same_gradients(ours, theirs):
    for (name, own), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(
            own.grad, other.grad, atol=2e-5, rtol=1e-4, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize("kind", [*tiny.ARCHITECTURES, "cohere", "granite", "phi"])
def test_loss_and_gradients_equal_the_stock_models(kind):
    changes = {"logits_scaling": 4.0} if kind == "granite" else {}
    ours, theirs = stock(kind, **changes), stock(kind, **changes)
    assert probe(ours.config, False) == (None, None, None, None)
    batch = collate(sequences(), packed=True)
    assert batch["inputs"]["input_ids"].shape == (1, sum(LENGTHS))
    loss = LanguageModel(ours, None, packed=True, chunked=True).next_token_loss(batch, 0)["loss"] / len(
        batch["targets"]
    )
    expected = theirs(**padded()).loss
    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=0)
    loss.backward()
    expected.backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi"])
@pytest.mark.parametrize("fast", [True, False])
def test_kl_penalty_equals_torchs(kind, fast):
    ours, theirs, batch = stock(kind), stock(kind), padded()
    model = LanguageModel(ours, stock(kind, seed=1).requires_grad_(False), packed=fast, chunked=fast)
    sums = model.next_token_loss(collate(sequences(), packed=fast), 0.3)
    targets = batch["labels"][:, 1:] != -100
    outputs = theirs(**batch)
    own, frozen = (each.logits[:, :-1][targets].log_softmax(-1) for each in (outputs, stock(kind, seed=1)(**batch)))
    divergence = functional.kl_div(frozen.detach(), own, log_target=True, reduction="sum")
    expected = outputs.loss * targets.sum() + 0.3 * divergence
    torch.testing.assert_close((sums["loss"], sums["kl"]), (expected, divergence), atol=1e-3, rtol=1e-5)
    (sums["loss"] / 50).backward()
    (expected / 50).backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi"])
@pytest.mark.parametrize("fast", [True, False])
def test_dpo_equals_the_papers_formula(kind, fast):
    ours, theirs, batch = stock(kind), stock(kind), padded()
    model = LanguageModel(ours, stock(kind, seed=1).requires_grad_(False), packed=fast, chunked=fast)
    loss = Spec(objective="dpo").chosen_objective.loss(model, collate(sequences(), packed=fast))["loss"]

    def log_likelihoods(each):
        logits = each(**batch).logits[:, :-1].transpose(1, 2)
        return -functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none").sum(dim=1)

    ratios = log_likelihoods(theirs) - log_likelihoods(stock(kind, seed=1)).detach()
    expected = -functional.logsigmoid(0.1 * (ratios[0::2] - ratios[1::2])).sum()
    torch.testing.assert_close(loss, expected, atol=1e-4, rtol=0)
    loss.backward()
    expected.backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_neither_full_logits_nor_a_dense_mask_is_ever_made(kind):
    model = LanguageModel(stock(kind), None, packed=True, chunked=True)
    batch = collate(sequences((150,) * 4, (1,) * 4), packed=True)
    with AllocationCounter(list(model.parameters())) as tracker:
        model.next_token_loss(batch, 0)["loss"].backward()
    assert 600 * 32 * 4 <= tracker.largest.bytes < min(600 * 600, 600 * 259 * 4) / 2


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bloom", {}),
        ("rwkv", {}),
    ],
)
def test_models_that_would_leak_take_the_plain_path_and_say_so(kind, changes, tmp_path):
    tiny.config(kind, **changes).save_pretrained(tmp_path)
    planned = plan(f"model.name={tmp_path}", "hardware=cpu", "method=full", "data.max_length=16")
    assert planned["packing"] is False
    assert "would not give this model's own outputs" in planned["reasons"]["packing"]
    assert "would change the result" in refused("plan", f"model.name={tmp_path}", "method=full", "memory.packing=true")


def test_head_with_a_transform_takes_the_plain_loss():
    assert "not a plain projection" in probe(tiny.config("bert", is_decoder=True), False).chunked_loss


def test_router_loss_equals_the_stock_models():
    ours, theirs, (sequence,) = stock("mixtral"), stock("mixtral"), sequences((9,), (1,))
    model = LanguageModel(ours, None, packed=True, chunked=False, router_loss=True)
    ids = torch.tensor(sequence.ids)[None].long()
    expected = theirs(input_ids=ids, labels=ids, output_router_logits=True).loss
    assert expected > theirs(input_ids=ids, labels=ids, output_router_logits=False).loss
    torch.testing.assert_close(
        model.sums(Spec().chosen_objective, collate([sequence], packed=True))["loss"] / 8, expected
    )


def documented_varlen(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa=False):
    """What torch documents for its CUDA-only kernel, with a dense mask."""
    assert cu_seq_q.dtype == torch.int32
    assert max_q == cu_seq_q.diff().max()
    places = torch.arange(len(query))
    example, ahead = torch.bucketize(places, cu_seq_q, right=True), places[None] - places[:, None]
    left, right = (len(query) if side < 0 else side for side in window_size)
    mask = (example[None] == example[:, None]) & (ahead >= -left) & (ahead <= right)
    by_head = (each.transpose(0, 1) for each in (query, key, value))
    return functional.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)


def test_flash_kernel_is_called_as_documented_and_a_wrong_one_is_caught(monkeypatch):
    cpu, name = torch.device("cpu"), "torch.nn.attention.varlen.varlen_attn"
    assert attention.varlen_fault(cpu, torch.bfloat16, 16), "the real kernel does not run on a CPU"
    monkeypatch.setattr(name, documented_varlen)
    assert attention.varlen_fault(cpu, torch.bfloat16, 16) is None
    monkeypatch.setattr(name, lambda *args, **options: documented_varlen(*args, **options | {"window_size": (-1, 0)}))
    assert "differs from the plain path" in attention.varlen_fault(cpu, torch.bfloat16, 16)


@pytest.fixture
def flash_versions(monkeypatch):
    """Stand-ins, registered with torch as the real ones are. A kernel's time is what the test says."""
    ran, seconds = [], {"FA2": 3.0, "FA3": 2.0, "FA4": 1.0, "cuDNN": 2.5}
    faults, repeated = {}, attention._repeated

    def kernel(*args, **options):
        ran.append(name := torch_attention.current_flash_attention_impl() or "FA2")
        return documented_varlen(*args, **options) * faults.get(name, 1)

    def timed(trial, device):
        trial()
        return seconds[ran[-1]]

    versions = [attention_choice.Flash(name, "json", ()) for name in ("FA3", "FA4")]
    for each in versions:
        monkeypatch.setitem(torch_attention._registry._FLASH_ATTENTION_IMPLS, each.name, Mock)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    monkeypatch.setattr(attention, "_repeated", lambda *args: ran.append("cuDNN") or repeated(*args))
    monkeypatch.setattr(attention_choice, "VERSIONS", versions)
    monkeypatch.setattr(attention_choice, "device_seconds", timed)
    yield seconds, faults
    torch_attention.restore_flash_attention_impl()


def test_the_fastest_attention_that_is_right_is_taken(flash_versions):
    seconds, faults = flash_versions
    choose = attention_choice.Candidates(torch.device("cpu"), torch.float32, [8], False, 24).choose
    faults["FA4"] = 1.2
    takes_cudnn, (left_out, taken) = choose(lengths_repeat=True)
    assert "FA4 is left out, because it failed its check: it differs" in left_out
    assert taken == "Attention runs on FA3, 1.5 times as fast as FA2."
    assert (takes_cudnn, torch_attention.current_flash_attention_impl()) == (False, "FA3")
    torch_attention.restore_flash_attention_impl()
    seconds["FA3"] = 4.0
    assert (choose(lengths_repeat=True)[0], choose(lengths_repeat=False)[0]) == (True, False)
    assert torch_attention.current_flash_attention_impl() is None


def test_sequences_of_one_length_run_as_a_batch(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", None)
    model, ids = LanguageModel(stock("llama"), None, True, True), torch.randint(3, 200, (3, 11))
    model.flash_sizes, model.repeated_length = [8], 11
    batch = collate([Tokens(each.numpy(), np.arange(11) > 0) for each in ids], packed=True)
    loss = model.next_token_loss(batch, 0)["loss"] / 30
    torch.testing.assert_close(loss, stock("llama")(input_ids=ids, labels=ids).loss, atol=1e-5, rtol=0)


def test_layers_whose_kernel_raises_take_the_plain_path_and_the_others_keep_it(monkeypatch):
    sizes = []

    def up_to_256(query, *args, **options):
        assert query.shape[-1] <= 256, "too wide"
        sizes.append(query.shape[-1])
        return documented_varlen(query, *args, **options)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", up_to_256)
    model, batch = LanguageModel(stock("gemma4_text"), None, True, True), collate(sequences(), packed=True)
    notice = model.use_flash(torch.device("cpu"), torch.float32)
    assert "heads of size 512 runs one example at a time, because the flash kernel failed its check: too wide" in notice
    sizes.clear()
    loss = model.next_token_loss(batch, 0)["loss"] / len(batch["targets"])
    assert sizes == [8]
    torch.testing.assert_close(loss, stock("gemma4_text")(**padded()).loss, atol=1e-5, rtol=0)


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_fp16_head_gradient_does_not_overflow_where_the_mean_would_not(beta):
    policy, frozen = stock("llama", initializer_range=0.001), stock("llama", seed=1, initializer_range=0.001)
    hidden, targets = torch.randn(700, 32), torch.zeros(700, dtype=torch.long)
    hidden[:, 0] = 200  # 700 times this is twice fp16's largest number
    inputs = (hidden.requires_grad_(), policy.lm_head.weight)
    own, other = policy.lm_head(hidden).log_softmax(-1), frozen.lm_head(hidden).log_softmax(-1).detach()
    expected = functional.nll_loss(own, targets) + beta * (own.exp() * (own - other)).sum() / 700
    with torch.autocast("cpu", torch.float16):
        loss = (
            chunked_loss.ChunkedHead(policy, frozen)(hidden, hidden.detach() if beta else None, targets, beta, False)[0]
            / 700
        )
    for found, wanted in zip(*(torch.autograd.grad(each * 64, inputs) for each in (loss, expected)), strict=True):
        assert (found - wanted).norm() / wanted.norm() < 0.01
