"""Fused experts, run so that their weights can be quantised, sharded and adapted.

transformers keeps each layer's experts in tensors of experts by outputs by inputs, and lets a function be registered
to run them. Its own would keep every dequantised weight for the backward pass, and peft would add a whole delta to
each. This one looks frozen weights up again, and applies adapters at their low rank.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.compat.torch import FakeTensor
from launcher.compat.transformers import (
    ExpertsInterface,
    apply_gate,
    apply_post_expert_norm,
    experts_implementation,
    set_experts_implementation,
)
from launcher.models import llama4
from launcher.models.blocks import TILES

_NAME = "launch"
_ALIGNMENT = 16  # bytes, for the rows of a grouped product


def fused_experts(model: nn.Module) -> dict[str, Any]:
    """The modules that follow transformers' interface for experts."""
    marks = {"has_gate", "is_transposed"}
    return {
        name: each for name, each in model.named_modules() if marks <= vars(each).keys() and list(each.parameters())
    }


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def take_over(model: nn.Module) -> list[Any]:
    """Have this file run the model's experts, and return them."""
    found = list(fused_experts(model).values())
    for experts in found:
        set_experts_implementation(experts, _NAME)
    llama4.route_through(model, _forward)
    return found


def is_taken_over(experts: Any) -> bool:
    return experts_implementation(experts) == _NAME


def can_be_spread(experts: Any) -> bool:
    """Whether each of its weights has a part for each expert, as expert parallelism needs."""
    names = [name for each in weight_names(experts) for name in (each, f"{each}_bias")]
    is_plain = all(name in names for name, _ in experts.named_parameters())
    return is_plain and not getattr(experts, "has_post_expert_norm", False)


def borrowed_parameters(experts: Any) -> list[nn.Parameter]:
    """Those that it uses without calling their own modules: quantised weights and adapters."""
    adapters = [half for layer in vars(experts).get("adapters", {}).values() for half in (layer.lora_A, layer.lora_B)]
    quantized = [each for name in weight_names(experts) if isinstance(each := getattr(experts, name), nn.Module)]
    return [parameter for module in (*quantized, *adapters) for parameter in module.parameters()]


def _grouped(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each expert's rows, which end at `ends`, times its matrix of inputs by outputs."""
    if isinstance(rows, FakeTensor):  # the planner's, with no values to split by. This takes the same memory
        return rows @ weights.to(rows.dtype)[0]
    is_aligned = all(size * rows.element_size() % _ALIGNMENT == 0 for size in weights.shape[1:])
    has_kernel = not rows.is_cuda or torch.cuda.get_device_capability() >= (8, 0)
    product = functional.grouped_mm if is_aligned and has_kernel else torch.ops.transformers.grouped_mm_fallback
    with torch.autocast(rows.device.type, enabled=False):
        outputs: Tensor = product(rows.contiguous(), weights.to(rows.dtype), offs=ends)
    return outputs


def _held(experts: Any, name: str) -> Any:
    """Under expert parallelism, only those of this rank."""
    held = getattr(experts, name)
    return held.to_local() if hasattr(held, "to_local") else held


def _weights(experts: Any, name: str) -> Tensor:
    """As experts by inputs by outputs."""
    held: Tensor = _held(experts, name)
    return held if experts.is_transposed else held.mT


def _bounds(rows: Tensor, ends: Tensor) -> list[int]:
    """Where each expert's rows begin, and the last one's end. The device is waited for once in a layer."""
    if isinstance(rows, FakeTensor):
        return [len(rows) * index // len(ends) for index in range(len(ends) + 1)]
    bounds: list[int] = vars(ends).get("bounds") or vars(ends).setdefault("bounds", [0, *ends.tolist()])
    return bounds


def _frozen_product(rows: Tensor, experts: Any, name: str, ends: Tensor, backward: bool) -> Tensor:
    """Quantised experts are decoded a group at a time, and only if the group has a token."""
    if isinstance(held := getattr(experts, name), Tensor):
        return _grouped(rows, _weights(experts, name).mT if backward else _weights(experts, name), ends)

    def product(group: range, own_rows: Tensor, own_ends: Tensor) -> Tensor:
        weights = held.decoded(group)
        return _grouped(own_rows, weights if backward else weights.mT, own_ends)

    if len(groups := held.groups()) == 1:
        return product(groups[0], rows, ends)
    bounds, outputs = _bounds(rows, ends), rows.new_empty(len(rows), held.shape[2 if backward else 1])
    for group in groups:
        if (start := bounds[group.start]) < (stop := bounds[group.stop]):
            outputs[start:stop] = product(group, rows[start:stop], ends[group.start : group.stop] - start)
    return outputs


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, experts: Any, name: str, ends: Tensor) -> Tensor:
        ctx.experts, ctx.name, ctx.ends = experts, name, ends
        return _frozen_product(rows, experts, name, ends, backward=False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _frozen_product(grads[0], ctx.experts, ctx.name, ctx.ends, backward=True), None, None, None


def _update(layer: Any, adapter: str, rows: Tensor, ends: Tensor, own: slice) -> Tensor:
    """peft keeps A as (experts · r) by inputs, and B as outputs by (r · experts). Every rank has them all."""
    rank, first, second = layer.r[adapter], layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    down = first.to(rows.dtype).view(len(first) // rank, rank, -1)[own]
    up = second.to(rows.dtype).view(len(second), rank, -1).permute(2, 1, 0)[own].contiguous()
    if spare := -rank % (_ALIGNMENT // rows.element_size()):
        down, up = (functional.pad(each, (0, 0, 0, spare)) for each in (down, up))
    return _grouped(_grouped(rows, down.mT, ends) * layer.scaling[adapter], up, ends)


def _project(experts: Any, name: str, rows: Tensor, owners: Tensor, ends: Tensor) -> Tensor:
    is_trained = getattr(getattr(experts, name), "requires_grad", False)
    outputs: Tensor = (
        _grouped(rows, _weights(experts, name), ends) if is_trained else _FrozenProduct.apply(rows, experts, name, ends)
    )
    if experts.has_bias:
        outputs = outputs + _held(experts, f"{name}_bias").index_select(0, owners).to(outputs.dtype)
    if layer := vars(experts).get("adapters", {}).get(name):
        own = group.own(experts.num_experts) if (group := vars(experts).get("expert_group")) else slice(None)
        for adapter in set(layer.active_adapters) & set(layer.lora_A):
            outputs = outputs + _update(layer, adapter, rows, ends, own)
    return outputs


def _compute(experts: Any, rows: Tensor, owners: Tensor, ends: Tensor) -> Tensor:
    first, second = weight_names(experts)
    inner = _project(experts, first, rows, owners, ends)
    inner = apply_gate(experts, inner) if experts.has_gate else experts.act_fn(inner)
    outputs = _project(experts, second, inner.to(rows.dtype), owners, ends)
    if getattr(experts, "has_post_expert_norm", False):
        outputs = apply_post_expert_norm(experts, outputs, owners)
    return outputs


@torch.compiler.disable
def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    device, (tokens, choices) = hidden_states.device, top_k_index.shape
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden_states.dtype
    vars(experts)["routed_width"] = choices * hidden_states.shape[-1]  # for the planner
    if (chosen := vars(experts).get("chosen")) is not None:
        chosen.append(top_k_index)  # once for each tile
    owners, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(experts.num_experts, device=device), right=True, out_int32=True)
    # Repeated and then permuted, so that the backward pass adds nothing up in an order that varies.
    rows = hidden_states.to(dtype).repeat_interleave(choices, dim=0).index_select(0, order)
    if group := vars(experts).get("expert_group"):
        outputs = group.run(rows, ends, partial(_compute, experts))
    else:
        outputs = _compute(experts, rows, owners, ends)
    by_token = outputs.index_select(0, order.argsort()).view(tokens, choices, -1)
    weighted = (top_k_weights[:, None].to(by_token.dtype) @ by_token)[:, 0]
    # Spread experts are a unit of FSDP, which would lose its hook on a view that the model adds to in place.
    return weighted.to(hidden_states.dtype, copy=bool(group))


ExpertsInterface.register(_NAME, _forward)


def start_counting(all_experts: list[Any]) -> None:
    for experts in all_experts:
        experts.chosen = []


def loads(all_experts: list[Any], is_real: Tensor) -> Tensor:
    """How many of the last pass's tokens each expert got, as layers by experts. `is_real` leaves padding out."""
    counts = is_real.new_zeros(len(all_experts), max(each.num_experts for each in all_experts), dtype=torch.float32)
    for row, experts in zip(counts, all_experts, strict=True):
        tiles = vars(experts).pop("chosen", [])
        if sum(map(len, tiles)) in (is_real.numel(), max(is_real.numel(), TILES)):
            chosen = torch.cat(tiles)[: is_real.numel()]
            row.index_add_(0, chosen.flatten(), is_real.flatten().float().repeat_interleave(chosen.shape[1]))
    return counts


def balance(counts: Any) -> dict[str, float]:
    """From `loads` summed over a step: the busiest expert's load over the average, and the share that got no token."""
    if not len(counts := counts[counts.sum(axis=1) > 0]):
        return {}
    busiest = counts.max(axis=1) / counts.mean(axis=1)
    return {"expert_imbalance": float(busiest.mean()), "idle_experts": float((counts == 0).mean())}
