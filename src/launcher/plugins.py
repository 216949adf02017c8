"""Packages in which each file is one choice, such as `optimizers/adamw.py` for `train.optimizer=adamw`.

Every file of such a package is imported to find its class, so it imports torch only inside the functions that need it.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any


def _defined_class(module_name: str, base_module: str) -> type:
    """The one class that the module defines on a class of `base_module`."""
    found = [
        each
        for each in vars(importlib.import_module(module_name)).values()
        if isinstance(each, type) and each.__module__ == module_name
        if any(base.__module__ == base_module for base in each.__mro__)
    ]
    if len(found) != 1:
        raise TypeError(f"{module_name} must define one subclass of a class in {base_module}, and has {len(found)}.")
    return found[0]


@cache
def choices(package: str, first: str, inner: str | None = None) -> dict[str, Any]:
    """From each file's name to its class. `first` is the default. With `inner`, a choice is a folder with that file."""
    members = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = [each.name for each in members if each.name != "base" and each.ispkg == bool(inner)]
    names.sort(key=lambda name: (name != first, name))
    suffix = f".{inner}" if inner else ""
    return {name: _defined_class(f"{package}.{name}{suffix}", f"{package}.base") for name in names}
