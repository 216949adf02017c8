"""Frozen linear layers in NF4 or int8, on bitsandbytes' kernels.

bitsandbytes' own modules keep a reference to the whole weight from forward to backward, which undoes sharding.
These look the weight up each time, and keep it in one flat parameter. ZeRO needs that to have the dtype of the
rest. FSDP needs bytes, because its 16-bit copies on CUDA rewrite whatever looks like a NaN.
"""

import logging
import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.models.blocks import find_blocks
from launcher.models.experts import fused_experts, is_taken_over, weight_names
from launcher.models.loading.deferred import materialise, stored_scales

MOST_ELEMENTS = 2**30  # in one tensor, as the kernels index with 32 bits
DECODED_ELEMENTS = 2**26  # of a layer's experts at a time, unless one has more
_NF4_BLOCK = 64
_OUTLIER_THRESHOLD = 6.0  # as in the LLM.int8() paper and in transformers


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: "QuantizedLinear") -> Tensor:
        ctx.layer = layer
        return layer.multiply(inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0] @ ctx.layer.weight, None


class QuantizedLinear(nn.Module):
    """A frozen linear layer that holds its weight packed. A subclass says how to pack and unpack it."""

    bits: float
    scale_bytes_per_weight: float
    decoding_kernels = 1
    only_experts = False
    """Whether the other layers are left as they are."""
    needs_scales = False
    """Whether it is made with the scale that each weight is stored with. A layer that has none is left as it is."""

    def __init__(
        self, weight: Tensor, bias: nn.Parameter | None, as_bytes: bool = False, scales: Tensor | None = None
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.compute_dtype = weight.dtype
        self.packed_bytes = math.ceil(weight.numel() * self.bits / 8)
        data = self.quantize(weight, scales).view(torch.uint8).flatten()
        data = functional.pad(data, (0, -self.packed_bytes % weight.element_size()))
        self.packed = nn.Parameter(data if as_bytes else data.view(weight.dtype), requires_grad=False)
        self.bias = bias

    def quantize(self, weight: Tensor, scales: Tensor | None) -> Tensor:
        raise NotImplementedError

    def rows(self, start: int, stop: int) -> Tensor:
        """Of the weight, dequantised."""
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        return self.rows(0, self.out_features)

    def multiply(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight)

    def data(self) -> Tensor:
        return self.packed.detach().view(torch.uint8)[: self.packed_bytes]

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _FrozenMatmul.apply(inputs.to(self.compute_dtype), self)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class Nf4Linear(QuantizedLinear):
    """QLoRA's 4-bit NormalFloat, with double quantisation."""

    bits = 4
    scale_bytes_per_weight = 1 / 64 + 4 / (64 * 256)

    def quantize(self, weight: Tensor, scales: Tensor | None) -> Tensor:
        from bitsandbytes.functional import quantize_4bit

        data, self.state = quantize_4bit(weight, blocksize=_NF4_BLOCK, quant_type="nf4", compress_statistics=True)
        return data

    def rows(self, start: int, stop: int) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

        state, first, last = self.state, start * self.in_features, stop * self.in_features
        if stop - start == self.out_features or first % _NF4_BLOCK or last % _NF4_BLOCK:
            whole: Tensor = dequantize_4bit(self.data().view(-1, 1), state)
            return whole[start:stop]
        # The scales are quantised too, in blocks of their own.
        size, blocks = state.state2.blocksize, range(first // _NF4_BLOCK, last // _NF4_BLOCK)
        around = state.absmax[blocks.start - blocks.start % size : blocks.stop]
        inner = {
            "absmax": state.state2.absmax[blocks.start // size : -(-blocks.stop // size)],
            "code": state.state2.code,
        }
        scales = dequantize_blockwise(around, **inner, blocksize=size)[-len(blocks) :] + state.offset
        shape = torch.Size([stop - start, self.in_features])
        part = QuantState(scales, shape, blocksize=_NF4_BLOCK, quant_type="nf4", dtype=state.dtype)
        decoded: Tensor = dequantize_4bit(self.data()[first // 2 : last // 2].view(-1, 1), part)
        return decoded


class Int8Linear(QuantizedLinear):
    """LLM.int8(): a scale for each row, and outlying inputs multiplied in 16 bits."""

    bits = 8
    scale_bytes_per_weight = 0.0

    def quantize(self, weight: Tensor, scales: Tensor | None) -> Tensor:
        from bitsandbytes.functional import int8_vectorwise_quant

        # On CUDA it would warn of a cast to fp16 in every product.
        logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
        data, self.row_scales, _ = int8_vectorwise_quant(weight.to(torch.float16))
        return data

    def _matrix(self) -> Tensor:
        return self.data().view(torch.int8).view(self.out_features, self.in_features)

    def rows(self, start: int, stop: int) -> Tensor:
        return self._matrix()[start:stop].to(self.compute_dtype).mul_(self.row_scales[start:stop, None] / 127)

    def multiply(self, inputs: Tensor) -> Tensor:
        import bitsandbytes

        state = bitsandbytes.MatmulLtState(CB=self._matrix(), SCB=self.row_scales)
        state.has_fp16_weights, state.threshold = False, _OUTLIER_THRESHOLD
        rows = bitsandbytes.matmul(inputs.reshape(-1, self.in_features).contiguous(), state.CB, state=state)
        return rows.to(inputs.dtype).view(*inputs.shape[:-1], self.out_features)


class QuantizedExperts(nn.ModuleList):
    """Stands where a tensor of fused experts was. Their matrices are stacked into one tall layer, or a few."""

    def __init__(
        self, weights: Tensor, kind: type[QuantizedLinear], as_bytes: bool, scales: Tensor | None = None
    ) -> None:
        super().__init__()
        self.shape, self.in_a_stack = weights.shape, max(1, MOST_ELEMENTS // weights[0].numel())
        for first in range(0, len(weights), self.in_a_stack):
            stack = slice(first, first + self.in_a_stack)
            of_stack = None if scales is None else scales[stack].flatten(0, 1)
            self.append(kind(weights[stack].flatten(0, 1).contiguous(), None, as_bytes, of_stack))

    def groups(self) -> list[range]:
        """The experts that are decoded together."""
        count, size = self.shape[0], max(1, DECODED_ELEMENTS // self.shape[1:].numel())
        stacks = [range(first, min(first + self.in_a_stack, count)) for first in range(0, count, self.in_a_stack)]
        return [stack[first : first + size] for stack in stacks for first in range(0, len(stack), size)]

    def decoded(self, group: range) -> Tensor:
        """As experts by outputs by inputs."""
        index, first = divmod(group.start, self.in_a_stack)
        stack, outputs = cast(QuantizedLinear, self[index]), self.shape[1]
        return stack.rows(first * outputs, (first + len(group)) * outputs).view(-1, *self.shape[1:])

    @property
    def weight(self) -> Tensor:
        """Dequantised, as experts by outputs by inputs."""
        stacks: list[Any] = [each.weight for each in self]
        return (torch.cat(stacks) if len(stacks) > 1 else stacks[0]).view(self.shape)


FORMATS: dict[str, type[QuantizedLinear]] = {"qlora": Nf4Linear, "lora_int8": Int8Linear}


def is_linear(module: nn.Module) -> bool:
    """Plain linear layers only: a subclass may do more, as the one inside nn.MultiheadAttention does."""
    return type(module) is nn.Linear or type(module).__name__ == "FalconLinear" or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # GPT-2's linear layer


def _frozen_layers(block: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each layer to quantise, with its name."""
    names = [name for name, each in block.named_modules() if is_linear(each) and name and "lora_" not in name]
    for name in names:
        layer: Any = block.get_submodule(name)
        if not layer.weight.requires_grad:
            yield name, layer


def _frozen_experts(block: nn.Module) -> Iterator[tuple[Any, str]]:
    """The same for fused experts: their module, and the name of each of its two tensors."""
    for experts in filter(is_taken_over, fused_experts(block).values()):
        yield from ((experts, name) for name in weight_names(experts) if not getattr(experts, name).requires_grad)


def quantized_weights(model: nn.Module, with_experts: bool) -> dict[str, bool]:
    """The frozen weights that a quantising method rounds, and whether each is held as inputs by outputs."""
    found = {}
    for prefix, block in find_blocks(model).items():
        for name, layer in _frozen_layers(block):
            found[f"{prefix}.{name}.weight"] = is_transposed(layer)
        for name, experts in fused_experts(block).items() if with_experts else ():
            frozen = [leaf for leaf in weight_names(experts) if not getattr(experts, leaf).requires_grad]
            found |= {f"{prefix}.{name}.{leaf}": experts.is_transposed for leaf in frozen}
    return found


def as_quantized(weight: Tensor, method: str, transposed: bool) -> Tensor:
    """The values that its quantised form has, which are what the adapters were fitted to."""
    matrices = weight.mT if transposed else weight
    kind = FORMATS[method]
    rounded = (
        QuantizedExperts(matrices, kind, False) if weight.ndim == 3 else kind(matrices.contiguous(), None)
    ).weight
    return (rounded.mT if transposed else rounded).contiguous()


def quantize_block(
    block: nn.Module, kind: type[QuantizedLinear], dtype: torch.dtype, device: torch.device, as_bytes: bool
) -> None:
    def read(weight: Tensor, transposed: bool) -> tuple[Tensor, Tensor | None] | None:
        """With any scales, both as outputs by inputs. None if it is to stay as it is."""
        scales = stored_scales(weight) if kind.needs_scales else None
        if kind.needs_scales and scales is None:
            return None
        materialise([weight])
        values = (weight.mT if transposed else weight).to(device, dtype)
        return values, scales.mT if transposed and scales is not None else scales

    for experts, name in _frozen_experts(block):
        if found := read(getattr(experts, name), experts.is_transposed):
            delattr(experts, name)
            setattr(experts, name, QuantizedExperts(found[0], kind, as_bytes, found[1]))
        del found
    for name, layer in () if kind.only_experts else _frozen_layers(block):
        if not (found := read(layer.weight, is_transposed(layer))):
            continue
        block.set_submodule(name, kind(found[0].contiguous(), layer.bias, as_bytes, found[1]))
        if is_transposed(layer):
            for holder in block.get_submodule(name.rpartition(".")[0]).modules():
                if hasattr(holder, "fan_in_fan_out") and name.endswith("base_layer"):
                    holder.fan_in_fan_out = False  # type: ignore[assignment]
