"""Llama 4's experts, fitted to transformers' interface for experts. Its own code runs each on every token."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.transformers import set_gate
from launcher.models.forward import replace_forward


def mixtures(model: nn.Module) -> Iterator[Any]:
    return (each for each in model.modules() if type(each).__name__ == "Llama4TextMoe")


def _gated(activation: Callable[[Tensor], Tensor], gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return up * activation(gate)


def describe_experts(model: Any) -> None:
    """With what the interface asks of them. It changes nothing about how they run."""
    for experts in (each.experts for each in mixtures(model)):
        experts.has_gate, experts.is_transposed, experts.has_bias = True, True, False
        experts.config = model.config.get_text_config()
        set_gate(experts, partial(_gated, experts.act_fn))


def _mixture(mixture: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The router's score scales an expert's input, and not its output."""
    tokens = hidden_states.reshape(-1, mixture.hidden_dim)
    scores, logits = mixture.router(tokens)
    chosen = logits.topk(mixture.top_k, dim=1).indices
    rows, chosen = (tokens[:, None] * scores.gather(1, chosen)[..., None]).flatten(0, 1), chosen.view(-1, 1)
    routed = mixture.experts(rows, chosen, torch.ones_like(chosen, dtype=rows.dtype))
    return mixture.shared_expert(tokens) + routed.view(len(tokens), mixture.top_k, -1).sum(dim=1), logits


def route_through(model: nn.Module, forward: Callable[..., Tensor]) -> None:
    """`forward` is as those that are registered with the interface."""
    for mixture in mixtures(model):
        replace_forward(mixture, partial(_mixture, mixture))
        replace_forward(mixture.experts, partial(forward, mixture.experts))
