"""Letting stock transformers load and run a model of any size on a CPU with a few GiB of RAM. No value changes."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from launcher.models.blocks import find_blocks
from launcher.models.loading.read_ahead import is_mapped, read_now, release_pages

_SMALL_BYTES = 2**20
_MOST_AT_ONCE = 2**25  # weights
_PRODUCTS = (functional.linear, functional.grouped_mm, torch.addmm, torch.bmm, torch.matmul, Tensor.matmul)
_HALVES = (torch.bfloat16, torch.float16)


def _on_disk(tensor: Tensor, scratch: Path) -> Tensor:
    """The file has no name once this returns, so its space is freed with the tensor."""
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)  # a full disk shows here
        file.flush()
        mapped = torch.from_file(file.name, shared=True, size=tensor.nbytes, dtype=torch.uint8)
    return mapped.view(tensor.dtype).view(tensor.shape)


@contextmanager
def frugal_loading(ram_bytes: int, scratch: Path) -> Iterator[None]:
    """transformers leaves most weights in their mapped files. What it casts, fuses or quantises gets a file too."""

    def spill(module: nn.Module, name: str, parameter: Any) -> None:
        nonlocal ram_bytes
        if parameter is None or parameter.is_meta or parameter.nbytes < _SMALL_BYTES or is_mapped(parameter):
            return
        if (ram_bytes := ram_bytes - parameter.nbytes) < 0:
            parameter.data = _on_disk(parameter.data, scratch)
            if getattr(parameter, "CB", None) is not None:  # int8 weights have a second name for their data
                parameter.CB = parameter.data
        release_pages()

    with register_module_parameter_registration_hook(spill):
        yield


class _ProductsInFp32(TorchFunctionMode):
    """A card adds 16-bit products up in fp32 too. Many CPUs have no 16-bit kernels, and are far slower without."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _PRODUCTS or not args or args[0].dtype not in _HALVES or "out" in kwargs:
            return function(*args, **kwargs)

        def wide(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value

        has_bias = any(each is not None for each in (*args[2:], *kwargs.values()))
        if function is functional.linear and args[1].numel() > _MOST_AT_ONCE and not has_bias:
            parts = args[1].split(max(1, _MOST_AT_ONCE // args[1].shape[1]))  # an output head would take GiBs in fp32
            return torch.cat([function(wide(args[0]), wide(part)).to(args[0].dtype) for part in parts], dim=-1)
        return function(*map(wide, args), **{name: wide(each) for name, each in kwargs.items()}).to(args[0].dtype)


@contextmanager
def frugal_passes(model: nn.Module) -> Iterator[None]:
    """Each block's weights are read in order before it runs, and let go after."""
    for block in find_blocks(model).values():
        block.register_forward_pre_hook(lambda block, _: read_now(block.parameters()))
        block.register_forward_hook(lambda *_: release_pages())
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            module.train()  # or on some CPUs bitsandbytes would repack its weights, and round them again
            vars(module).update(compute_dtype=torch.float32, compute_type_is_set=True)
    with _ProductsInFp32():
        yield
