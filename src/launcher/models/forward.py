"""The one place where a module's `forward` is replaced. `transforms/` says in which order that happens.

It is replaced on the instance, inside the module's hooks. So sharded weights are gathered once, parameters keep their
names, and no other model of the same class is touched.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    module.forward = forward


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *bound: Any) -> None:
    """A call then runs `wrapper(*bound, the forward so far, *its arguments)`."""
    replace_forward(module, partial(wrapper, *bound, module.forward))


def is_wrapped(module: nn.Module) -> bool:
    return "forward" in vars(module)


@contextmanager
def restoring_forwards(model: nn.Module) -> Iterator[None]:
    """Undoes whatever is wrapped inside the block."""
    before = {module: vars(module).get("forward") for module in model.modules()}
    try:
        yield
    finally:
        for module, forward in before.items():
            vars(module).pop("forward", None)
            if forward:
                replace_forward(module, forward)
