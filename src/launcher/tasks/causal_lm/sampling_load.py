"""For the planner: which engine samples, and what it needs to know of the model."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from launcher.data.batch import collate
from launcher.data.examples import Tokens
from launcher.errors import Refusal, first_line
from launcher.models.loading.prequantized import stored_format
from launcher.models.towers import is_multimodal
from launcher.plan.estimate.sampling import SamplingLoad
from launcher.plan.schema import SamplingPlan
from launcher.plan.workload import Workload
from launcher.rl.engines.base import Request, Setup
from launcher.rl.engines.builtin import Builtin
from launcher.rl.weights import Weights
from launcher.spec.schema import Spec
from launcher.tasks.causal_lm import reward_model
from launcher.tasks.causal_lm.model import LanguageModel
from launcher.tasks.causal_lm.probe import TOLERANCE, fault_of, small_model

_PROMPT, _ROLLOUTS, _TOKENS = (5, 9, 7, 11, 6, 8), 3, 7


class SamplingFaults(NamedTuple):
    """Why the built-in engine cannot sample, and why training cannot compute a prompt once. None if they can."""

    builtin: str | None
    sharing: str | None


def _logprobs(model: Any, ids: list[int], temperature: float) -> torch.Tensor:
    """Of the tokens after the prompt, from the model's own forward pass."""
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, len(_PROMPT) - 1 : -1] / temperature
    found: torch.Tensor = logits.log_softmax(-1).gather(1, torch.tensor(ids[len(_PROMPT) :])[:, None])[:, 0]
    return found


def _builtin_fault(spec: Spec, config: Any, model: Any) -> str | None:
    copy = small_model(config, spec.model.trust_remote_code)
    plan = SamplingPlan(engine="builtin", at_once=_ROLLOUTS, cache_tokens=256, page_tokens=4, pass_tokens=16)
    engine = Builtin(
        Setup(spec, plan, Weights(copy, model, nn.Parameter.detach, torch.device("cpu")), [0], lambda: None)
    )
    try:
        with engine.awake():
            found = engine.generate([Request(_PROMPT, _TOKENS, (number,)) for number in range(_ROLLOUTS)])
    except Exception as error:  # any failure means that it does not serve this architecture
        return first_line(error)[:200]
    for each in found:
        expected = _logprobs(model, [*_PROMPT, *each.ids], engine.temperature)
        if not torch.allclose(torch.tensor(each.logprobs), expected, atol=10 * TOLERANCE / min(engine.temperature, 1)):
            return "its probabilities are not the model's own"
    return None


def _sharing_fault(model: Any) -> str | None:
    rollouts = [[*_PROMPT, *range(10 + number, 10 + number + _TOKENS)] for number in range(_ROLLOUTS)]
    expected = torch.cat([_logprobs(model, ids, 1) for ids in rollouts])
    mask = np.arange(len(rollouts[0])) >= len(_PROMPT)
    family = [Tokens(np.array(ids, np.int32), mask, at and len(_PROMPT) - 1) for at, ids in enumerate(rollouts)]

    def shared() -> torch.Tensor:
        return -LanguageModel(model, None, packed=True, chunked=False).token_losses(collate(family, packed=True)).policy

    return fault_of(shared, expected, "this model mixes tokens outside its attention")


@torch.no_grad()
def probe_sampling(spec: Spec, config: Any) -> SamplingFaults:
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        try:
            model = small_model(config, spec.model.trust_remote_code)
        except Exception as error:
            reason = f"no small copy of this architecture can be built to check it on ({first_line(error)[:100]})"
            return SamplingFaults(reason, reason)
        return SamplingFaults(_builtin_fault(spec, config, model), _sharing_fault(model))


def _vllm_fault(spec: Spec) -> str | None:
    if not spec.hardware.vllm:
        return "hardware.vllm names no environment that has it"
    if spec.model.media:
        return "it is not given images or audio"
    if spec.method != "full" and (spec.lora.dora or spec.lora.experts):
        return "it cannot be given DoRA or adapters on experts"
    if spec.model.config or spec.model.new_tokens or spec.lora.untie_head or spec.model.vocabulary_multiple > 1:
        return "it reads the base's own config, which this recipe changes"
    return None


def _choose_engine(spec: Spec, device_type: str, model_type: str, builtin_fault: str | None) -> tuple[str, str]:
    """And the reason."""
    asked, vllm_fault = spec.get("rl.engine"), _vllm_fault(spec)
    if asked == "vllm" and vllm_fault:
        raise Refusal(f"rl.engine=vllm cannot be used: {vllm_fault}.", "Use rl.engine=auto, or see docs/rl.md.")
    if asked == "vllm" or (asked == "auto" and not vllm_fault and (device_type == "cuda" or builtin_fault)):
        return "vllm", "as asked" if asked == "vllm" else "the fastest, and hardware.vllm has it"
    if builtin_fault:
        raise Refusal(
            f"transformers' continuous batching cannot sample from {model_type}: {builtin_fault.rstrip('.')}.",
            f"vLLM may serve it, but {vllm_fault}." if vllm_fault else "Use rl.engine=vllm.",
        )
    faster = f"; vLLM is many times faster, but {vllm_fault}" if device_type == "cuda" and vllm_fault else ""
    return "builtin", "as asked" if asked == "builtin" else f"each rollout depends only on its seed{faster}"


def _sends_adapter(spec: Spec, config: Any) -> bool:
    """Otherwise vLLM gets whole weights. It would not round a base as QLoRA does, nor find a tower model's layers."""
    is_plain_base = not (is_multimodal(config) or stored_format(config))
    is_plain_adapter = not spec.lora.also_train and not any("head" in target for target in spec.lora.targets)
    return spec.method == "lora" and is_plain_base and is_plain_adapter


def _cache_sizes(config: Any, width: int) -> dict[str, Any]:
    """Three of a `SamplingLoad`'s fields, where a number takes `width` bytes."""
    text = config.get_text_config()
    layers = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text] * text.num_hidden_layers
    cached, reading, scores = 0, 0, 2 * width
    for layer in layers:
        heads = int(np.max(getattr(layer, "num_attention_heads", None) or 1))
        size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        size = max(size, getattr(layer, "qk_head_dim", None) or 0)
        own = 2 * int(np.max(getattr(layer, "num_key_value_heads", None) or heads)) * size * width
        cached, reading = cached + own, max(reading, own + 2 * heads * size * width)
        # With a soft cap or sinks, attention runs in plain PyTorch, and each head's scores exist three times.
        if getattr(layer, "attn_logit_softcapping", None) or text.model_type == "gpt_oss":
            scores = max(scores, 2 * width + heads * (4 + 2 * width))
    return {"cache_bytes": cached, "reading_bytes": reading, "scores_bytes": scores}


def describe_sampling(workload: Workload, config: Any, faults: SamplingFaults, device_type: str) -> SamplingLoad:
    """`config` is the model's own."""
    spec, data, width = workload.spec, workload.data, workload.dtype.itemsize
    asked = spec.chosen_objective.sampling
    assert asked
    engine, reason = _choose_engine(spec, device_type, config.model_type, faults.builtin)
    longest, reward_specs = workload.longest - asked.max_tokens, reward_model.reward_specs(spec)
    return SamplingLoad(
        asked,
        engine,
        reason,
        device_type,
        longest_prompt=longest,
        mean_prompt=min(data.tokens / data.examples, longest) if data else longest,
        sharing_fault=faults.sharing or (None if workload.packing else "sequences are not packed"),
        policy=workload.units_of("policy"),
        compute_bytes=width,
        width=workload.width,
        vocabulary=config.get_text_config().vocab_size,
        **_cache_sizes(config, width),
        sends_adapter=_sends_adapter(spec, config),
        reward_model_bytes=sum(reward_model.resident_bytes(each, width) for each in reward_specs.values()),
    )
