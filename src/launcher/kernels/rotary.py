"""Rotary embeddings whose frequencies depend on the length, as LongRoPE's and dynamic NTK's do."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from launcher.models.forward import wrap_forward


def _follows_length(module: nn.Module) -> bool:
    kinds = vars(module).get("rope_type")
    return any(kind in ("dynamic", "longrope") for kind in (kinds.values() if isinstance(kinds, dict) else [kinds]))


def find_length_dependent(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _follows_length(module)]


class WholePackRotary:
    """They go by the largest position that they are given, and the ranks of a context group must agree on that."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self.longest: int | None = None
        for module in (module for model in models for module in find_length_dependent(model)):
            wrap_forward(module, self.run)

    def run(self, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.longest is None:
            return forward(x, position_ids, *args, **kwargs)
        with_last = functional.pad(position_ids, (0, 1), value=self.longest - 1)
        return tuple(table[..., :-1, :] for table in forward(x, with_last, *args, **kwargs))
