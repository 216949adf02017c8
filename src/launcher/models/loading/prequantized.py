"""Checkpoints that are stored quantised. Their weights are dequantised a tensor at a time, as they are placed."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.compat.transformers import unpack_mxfp4
from launcher.errors import Refusal
from launcher.models.loading.deferred import Deferred, Stored

Tensors = dict[str, Tensor]
Settings = dict[str, Any]


class Packed(NamedTuple):
    """One weight that is stored quantised."""

    name: str
    shape: tuple[int, ...]
    keys: list[str]
    """The stored tensors that it stands for, in the order in which `unpack` takes them."""
    unpack: Callable[..., Tensor]


def _fp8(tensors: Tensors, settings: Settings) -> Iterator[Packed]:
    """With a scale for the whole matrix, each row or each block."""
    groups = (settings.get("config_groups") or {}).values()
    block = settings.get("weight_block_size") or next((each["weights"].get("block_structure") for each in groups), None)

    def unpack(values: Tensor, scales: Tensor) -> Tensor:
        scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
        scales = scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
        for axis in (-2, -1):
            if 1 < scales.shape[axis] < values.shape[axis]:
                width = block[axis] if block else math.ceil(values.shape[axis] / scales.shape[axis])
                scales = scales.repeat_interleave(width, axis).narrow(axis, 0, values.shape[axis])
        return values.float().mul_(scales)

    for name, values in tensors.items():
        names = (f"{name}_scale_inv", f"{name}_scale", name.removesuffix("weight") + "scale")
        if (
            values.is_floating_point()
            and values.element_size() == 1
            and (scales := [each for each in names if each in tensors])
        ):
            yield Packed(name, values.shape, [name, scales[0]], unpack)


def _mxfp4(tensors: Tensors, settings: Settings) -> Iterator[Packed]:
    for key, blocks in tensors.items():
        if (name := key.removesuffix("_blocks")) != key:
            experts, outputs, groups, group_bytes = blocks.shape
            unpack = partial(unpack_mxfp4, rows_per_chunk=2**20)
            yield Packed(name, (experts, groups * group_bytes * 2, outputs), [key, f"{name}_scales"], unpack)


def _bitsandbytes(tensors: Tensors, settings: Settings) -> Iterator[Packed]:
    from bitsandbytes import functional

    def unpack_4bit(parts: list[str], codes: Tensor, *values: Tensor) -> Tensor:
        state = functional.QuantState.from_dict(dict(zip(parts, values, strict=True)), codes.device)
        weight: Tensor = functional.dequantize_4bit(codes.view(torch.uint8).view(-1, 1), state)
        return weight

    for key, tensor in tensors.items():
        name, is_4bit, kind = key.partition(".quant_state.")
        if is_4bit:
            parts = ["absmax", "quant_map", "nested_absmax", "nested_quant_map", f"quant_state.{kind}"]
            parts = [part for part in parts if f"{name}.{part}" in tensors]
            shape = json.loads(tensor.numpy().tobytes())["shape"]
            yield Packed(name, shape, [name, *(f"{name}.{part}" for part in parts)], partial(unpack_4bit, parts))
        elif key.endswith(".SCB"):
            name = key.removesuffix("SCB") + "weight"
            yield Packed(name, tensors[name].shape, [name, key], functional.int8_vectorwise_dequant)


_FORMATS = {
    "fp8": ("FP8", _fp8),
    "fbgemm_fp8": ("FP8", _fp8),
    "float-quantized": ("FP8", _fp8),
    "mxfp4": ("MXFP4", _mxfp4),
    "bitsandbytes": ("bitsandbytes' format", _bitsandbytes),
}


def _settings(config: Any) -> Settings:
    return dict(getattr(config, "quantization_config", None) or {})


def _method(settings: Settings) -> str:
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else "an unnamed format")
    return str(settings.get("format") if method == "compressed-tensors" else method)


def stored_method(config: Any) -> str | None:
    """The config's own name for its format."""
    return _method(settings) if (settings := _settings(config)) else None


def stored_format(config: Any) -> str | None:
    """None if the checkpoint is not quantised. Refuses a format that cannot be read."""
    if not (settings := _settings(config)):
        return None
    if _method(settings) not in _FORMATS:
        raise Refusal(
            f"{config.name_or_path} is already quantised, as {_method(settings)}, which cannot be trained.",
            "Give the model that it was made from, or its FP8, MXFP4 or bitsandbytes form.",
            "method=qlora holds it in 4 bits.",
        )
    return _FORMATS[_method(settings)][0]


def dequantised(tensors: Tensors, config: Any, dtype: torch.dtype) -> dict[str, Stored]:
    stored: dict[str, Stored] = dict(tensors)

    def make(packed: Packed) -> Tensor:
        return packed.unpack(*(tensors[key] for key in packed.keys)).to(dtype).view(packed.shape)

    def make_scales(packed: Packed) -> Tensor:
        return packed.unpack(torch.ones(packed.shape), tensors[packed.keys[1]])

    for packed in _FORMATS[_method(_settings(config))][1](tensors, _settings(config)) if stored_format(config) else ():
        for key in packed.keys:
            del stored[key]
        sources = [tensors[key] for key in packed.keys]
        shape, is_e4m3 = torch.Size(packed.shape), sources[0].dtype == torch.float8_e4m3fn
        scales = Deferred(shape, torch.float32, sources[1:], partial(make_scales, packed)) if is_e4m3 else None
        stored[packed.name] = Deferred(shape, dtype, sources, partial(make, packed), scales)
    return stored
