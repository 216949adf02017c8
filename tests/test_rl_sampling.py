"""The parts under RL: drawing tokens, attention to a shared prompt, the weights that an engine gets, and the log."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import AutoModelForCausalLM

from launcher.check import tiny
from launcher.kernels import attention
from launcher.kernels.onednn import use_onednn
from launcher.models import adapters, experts
from launcher.models.loading.stored import mapped_tensors, sources_for
from launcher.plan.schema import SamplingPlan
from launcher.rl import log
from launcher.rl.advantages import advantages
from launcher.rl.drawing import draw
from launcher.rl.engines.base import Request, Setup
from launcher.rl.engines.builtin import Builtin
from launcher.rl.weights import Weights
from launcher.run.folder import RunFolder
from launcher.spec.schema import Lora, Spec

CPU = torch.device("cpu")


def test_draws_follow_the_distribution_at_the_temperature():
    logits, count = torch.randn(23, generator=torch.Generator().manual_seed(0)) * 2, 20_000
    tokens, logprobs = draw(logits.expand(count, -1), 1.5, [(number,) for number in range(count)])
    expected = (logits / 1.5).softmax(-1)
    chi_squared = ((torch.bincount(tokens, minlength=23) - count * expected) ** 2 / (count * expected)).sum()
    assert chi_squared < 48.3  # which 22 degrees of freedom pass once in a thousand
    assert torch.allclose(logprobs, expected.log()[tokens], atol=1e-5)


def test_rounding_does_not_change_draws_from_a_long_tail():
    generator = torch.Generator().manual_seed(0)
    logits, seeds = torch.randn(500, 50_000, generator=generator) * 2, [(number,) for number in range(500)]
    rounded = logits + torch.randn(logits.shape, generator=generator) * 1e-5
    assert torch.equal(draw(logits, 1.0, seeds)[0], draw(rounded, 1.0, seeds)[0])


def test_a_cache_too_small_for_all_rollouts_changes_none_and_is_given_back(world):
    requests = [Request(tuple(range(3, 20 + row)), 30, (row, number)) for row in range(3) for number in range(4)]

    def sampled(cache_tokens, pass_tokens):
        copy, live = (AutoModelForCausalLM.from_pretrained(world.model) for _ in range(2))
        plan = SamplingPlan(
            engine="builtin", at_once=3, cache_tokens=cache_tokens, page_tokens=4, pass_tokens=pass_tokens
        )
        engine = Builtin(Setup(Spec(), plan, Weights(copy, live, torch.Tensor.detach, CPU), [tiny.EOS], lambda: None))
        with engine.awake():
            found = engine.generate(requests)
        assert sum(each.numel() for each in copy.parameters()) == 0
        return found

    for tight, ample in zip(sampled(56, 8), sampled(4096, 512), strict=True):
        assert tight.ids == ample.ids
        assert tight.logprobs == pytest.approx(ample.logprobs, abs=1e-4)


def flash_by_its_definition(query, key, value, query_bounds, key_bounds, *_, scale, window_size, enable_gqa):
    """As torch documents `varlen_attn`, which needs a card: the last query lines up with the last key."""
    outputs = []
    for (q0, q1), (k0, k1) in zip(query_bounds.unfold(0, 2, 1), key_bounds.unfold(0, 2, 1), strict=True):
        behind = torch.arange(k1 - k0 - (q1 - q0), k1 - k0)[:, None] - torch.arange(k1 - k0)
        seen = (behind >= 0) & ((behind <= window_size[0]) | (window_size[0] < 0))
        states = (each.transpose(0, 1) for each in (query[q0:q1], key[k0:k1], value[k0:k1]))
        outputs.append(
            functional.scaled_dot_product_attention(*states, seen, scale=scale, enable_gqa=True).transpose(0, 1)
        )
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 5, 600])
@pytest.mark.parametrize("flash", [False, True])
def test_attention_to_a_shared_prompt_is_that_of_whole_sequences(monkeypatch, window, flash):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", flash_by_its_definition)
    lengths, shared = [7, 30, 3, 700, 4, 2], [0, 0, 20, 20, 0, 1]
    generator = torch.Generator().manual_seed(0)
    states = [torch.randn(1, heads, sum(lengths), 8, generator=generator, requires_grad=True) for heads in (4, 2, 2)]
    segments = attention.Segments(lengths, [8] * flash, CPU, shared=shared)
    found = attention.packed_attention(None, *states, None, segments=segments, sliding_window=window)[0]

    owner, place = torch.repeat_interleave(torch.tensor(lengths)), torch.cat([torch.arange(each) for each in lengths])
    place += torch.tensor(shared)[owner]
    holder = torch.tensor([0, 1, 1, 1, 4, 4])[owner]
    is_prompt = (holder[:, None] == owner) & (place < torch.tensor(shared)[owner][:, None])
    behind = place[:, None] - place
    seen = ((owner[:, None] == owner) | is_prompt) & (behind >= 0) & (behind < (window or 10**6))
    expected = functional.scaled_dot_product_attention(*states, seen, enable_gqa=True).transpose(1, 2)
    gradients = [torch.autograd.grad(each.square().sum(), states) for each in (found, expected)]
    torch.testing.assert_close([found, *gradients[0]], [expected, *gradients[1]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_whole_weights_for_vllm_are_pefts_merge_under_the_files_own_names(kind):
    folder = tiny.save_model(Path(kind), kind)

    def adapted():
        model = AutoModelForCausalLM.from_pretrained(folder)
        experts.take_over(model)
        adapters.add_adapters(model, Lora(r=4))
        return model

    live, stock = adapted(), AutoModelForCausalLM.from_pretrained(folder)
    in_files = sources_for(mapped_tensors(folder), stock)
    targets = [name for name, each in live.named_modules() if each in adapters.lora_layers(live)]
    stock = get_peft_model(stock, LoraConfig(r=4, lora_alpha=32, target_modules=targets, init_lora_weights=False))
    live.load_state_dict(
        {name: each for name, each in stock.base_model.model.state_dict().items() if "lora" in name}, False
    )
    before = {name: each.clone() for name, each in live.state_dict().items()}
    weights = Weights(adapted(), live, torch.Tensor.detach, CPU, in_files=lambda: in_files)
    found = {name: each.clone() for part in weights.merged() for name, each in part.items()}
    stock.merge_and_unload().save_pretrained("merged")
    torch.testing.assert_close(found, dict(mapped_tensors(Path("merged"))))
    torch.testing.assert_close(live.state_dict(), before, atol=0, rtol=0)


def test_a_rollout_with_no_verdict_has_no_say():
    assert advantages([1, None, 3], scaled=False) == [-1, 0, 1]
    assert advantages([0.1, 0.1, 0.1, None], scaled=True) == [0] * 4


@pytest.mark.parametrize("steps", [2, 40, 400])
def test_the_log_of_a_large_run_is_a_bounded_even_sample(monkeypatch, tmp_path, steps):
    monkeypatch.setattr(log, "_MOST_BYTES", 20_000)
    folder = RunFolder(tmp_path)
    for step in (*range(1, steps), *range(steps // 2, steps + 1)):  # it resumes half way
        log.write_rollouts(folder, [[{"completion": "x" * 80}] * 2] * 8, step, steps)
    kept = [json.loads(line)["step"] for line in folder.rollouts_file.read_text().splitlines()]
    assert kept == sorted(kept)
    assert len(kept) == 32 if steps == 2 else 10_000 < folder.rollouts_file.stat().st_size <= 20_500
    assert kept[0] == 1
    assert kept[-1] > 0.95 * steps


@pytest.mark.parametrize("shape", [(1, 1, 128), (1, 9, 128), (5, 128)])
def test_the_samplers_linear_layers_on_a_cpu_are_torchs(shape):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(128, 160), torch.nn.Linear(160, 128, bias=False)).requires_grad_(False)
    x = torch.randn(*shape, 2)[..., 0]  # not contiguous
    expected = layers(x)
    use_onednn(layers.modules())
    torch.testing.assert_close(layers(x), expected)
