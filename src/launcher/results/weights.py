"""Reading a checkpoint's tensors in one process."""

import warnings
from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from launcher.compat.torch import is_persistent_buffer


class SavedTensors(dcp.FileSystemReader):
    """A checkpoint's tensors by key. Its index is read once, however many are asked for."""

    @cached_property
    def _index(self) -> Any:
        return super().read_metadata()

    def read_metadata(self, *args: Any, **options: Any) -> Any:
        return self._index

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return {key: entry.size for key, entry in self._index.state_dict_metadata.items()}

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """In place. A sharded tensor gets its own part."""
        if tensors:
            with warnings.catch_warnings(action="ignore"):  # that it reads without a process group
                dcp.load(dict(tensors), storage_reader=self, no_dist=True)

    def tensor(self, key: str) -> Tensor:
        self.fill({key: (value := torch.empty(self.shapes[key]))})
        return value

    def names(self, prefix: str) -> list[str]:
        return [key.removeprefix(prefix) for key in self.shapes if key.startswith(prefix)]


def tied_names(model: nn.Module) -> dict[str, list[str]]:
    """For each parameter's name, all the names that it has."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return {name: tied for tied in names.values() for name in tied}


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Such as BatchNorm's running statistics, by their keys in a checkpoint."""
    return {
        f"buffers.{prefix}{prefix and '.'}{name}": buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent_buffer(module, name)
    }
