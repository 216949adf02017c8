"""Frozen linear layers in NF4 or int8, on bitsandbytes' kernels.

bitsandbytes' own modules keep a reference to the whole weight from forward to backward, which undoes sharding.
These look the weight up each time, and keep it in one flat parameter. ZeRO needs that to have the dtype of the
rest. FSDP needs bytes, because its 16-bit copies on CUDA rewrite whatever looks like a NaN.
"""

import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.models.blocks import find_blocks
from launcher.models.experts import fused_experts, is_taken_over, weight_names
from launcher.models.loading.deferred import materialise

MOST_ELEMENTS = 2**30  # in one tensor, as the kernels index with 32 bits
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

    bits: int
    scale_bytes_per_weight: float

    def __init__(self, weight: Tensor, bias: nn.Parameter | None, as_bytes: bool = False) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.compute_dtype = weight.dtype
        self.packed_bytes = math.ceil(weight.numel() * self.bits / 8)
        data = self.quantize(weight).view(torch.uint8).flatten()
        data = functional.pad(data, (0, -self.packed_bytes % weight.element_size()))
        self.packed = nn.Parameter(data if as_bytes else data.view(weight.dtype), requires_grad=False)
        self.bias = bias

    def quantize(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        """Dequantised."""
        raise NotImplementedError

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

    def quantize(self, weight: Tensor) -> Tensor:
        from bitsandbytes.functional import quantize_4bit

        data, self.state = quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=True)
        return data

    @property
    def weight(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.data().view(-1, 1), self.state)


class Int8Linear(QuantizedLinear):
    """LLM.int8(): a scale for each row, and outlying inputs multiplied in 16 bits."""

    bits = 8
    scale_bytes_per_weight = 0.0

    def quantize(self, weight: Tensor) -> Tensor:
        from bitsandbytes.functional import int8_vectorwise_quant

        # On CUDA it would warn of a cast to fp16 in every product.
        logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
        data, self.row_scales, _ = int8_vectorwise_quant(weight.to(torch.float16))
        return data

    def _matrix(self) -> Tensor:
        return self.data().view(torch.int8).view(self.out_features, self.in_features)

    @property
    def weight(self) -> Tensor:
        return self._matrix().to(self.compute_dtype).mul_(self.row_scales[:, None] / 127)

    def multiply(self, inputs: Tensor) -> Tensor:
        import bitsandbytes

        state = bitsandbytes.MatmulLtState(CB=self._matrix(), SCB=self.row_scales)
        state.has_fp16_weights, state.threshold = False, _OUTLIER_THRESHOLD
        rows = bitsandbytes.matmul(inputs.reshape(-1, self.in_features).contiguous(), state.CB, state=state)
        return rows.to(inputs.dtype).view(*inputs.shape[:-1], self.out_features)


class QuantizedExperts(nn.ModuleList):
    """Stands where a tensor of fused experts was. Their matrices are stacked into one tall layer, or a few."""

    def __init__(self, weights: Tensor, kind: type[QuantizedLinear], as_bytes: bool) -> None:
        stacks = weights.split(max(1, MOST_ELEMENTS // weights[0].numel()))
        super().__init__(kind(stack.flatten(0, 1).contiguous(), None, as_bytes) for stack in stacks)
        self.shape = weights.shape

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


def _frozen_layers(block: nn.Module) -> Iterator[tuple[str, Any, Tensor]]:
    """Each layer to quantise, with its name and its weight as outputs by inputs."""
    names = [name for name, each in block.named_modules() if is_linear(each) and name and "lora_" not in name]
    for name in names:
        layer: Any = block.get_submodule(name)
        if not layer.weight.requires_grad:
            materialise([layer.weight])
            yield name, layer, layer.weight.T if is_transposed(layer) else layer.weight


def _frozen_experts(block: nn.Module) -> Iterator[tuple[Any, str, Tensor]]:
    """The same for fused experts: their module, and the name and value of each of its two tensors."""
    for experts in filter(is_taken_over, fused_experts(block).values()):
        for name in weight_names(experts):
            if not (weights := getattr(experts, name)).requires_grad:
                materialise([weights])
                yield experts, name, weights.mT if experts.is_transposed else weights


def quantized_weights(model: nn.Module, with_experts: bool) -> dict[str, bool]:
    """The frozen weights that a quantising method rounds, and whether each is held as inputs by outputs."""
    found = {}
    for prefix, block in find_blocks(model).items():
        for name, layer, _ in _frozen_layers(block):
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
    for experts, name, weights in _frozen_experts(block):
        delattr(experts, name)
        setattr(experts, name, QuantizedExperts(weights.to(device, dtype), kind, as_bytes))
    for name, layer, matrix in _frozen_layers(block):
        block.set_submodule(name, kind(matrix.to(device, dtype).contiguous(), layer.bias, as_bytes))
        if is_transposed(layer):
            for holder in block.get_submodule(name.rpartition(".")[0]).modules():
                if hasattr(holder, "fan_in_fan_out") and name.endswith("base_layer"):
                    holder.fan_in_fan_out = False  # type: ignore[assignment]
