"""Full fine-tuning of a chosen part of the weights."""

import re
from collections.abc import Sequence

from torch import nn

from launcher.errors import Refusal
from launcher.models.blocks import find_blocks
from launcher.models.classifiers import SCORE
from launcher.models.towers import language_modules, text_name
from launcher.units import listed

_BLOCKS = re.compile(r"(first|last|spread):([1-9]\d*)")


def _chosen_blocks(blocks: list[nn.Module], place: str, count: int) -> list[nn.Module]:
    if place == "first":
        return blocks[:count]
    if place == "last":
        return blocks[-count:]
    stride, left_over = divmod(len(blocks), count)
    if left_over:
        raise Refusal(f"model.train_only has spread:{count}, which does not divide the model's {len(blocks)} blocks.")
    return blocks[stride - 1 :: stride]


def chosen_weights(model: nn.Module, choices: Sequence[str]) -> set[str]:
    """The names of those that the `choices` name."""
    # Tied weights go by each of their names.
    weights = dict(model.named_parameters(remove_duplicate=False))
    reached = set(language_modules(model).values())
    blocks = [block for block in find_blocks(model).values() if block in reached]
    chosen = set[int]()
    for choice in choices:
        if some := _BLOCKS.fullmatch(choice):
            found = [each for block in _chosen_blocks(blocks, some[1], int(some[2])) for each in block.parameters()]
        else:
            found = [
                each for name, each in weights.items() if re.match(choice, name) or re.match(choice, text_name(name))
            ]
        if not found:
            names = dict.fromkeys(re.sub(r"\.\d+\.", ".0.", name) for name in weights)
            raise Refusal(
                f"model.train_only has {choice!r}, and no weight's name starts like that.",
                f"The names are like {listed(names, most=16)}.",
            )
        chosen.update(map(id, found))
    return {name for name, each in weights.items() if id(each) in chosen}


def train_only(model: nn.Module, choices: Sequence[str]) -> None:
    """Freezes every other weight, but for a score head."""
    chosen = chosen_weights(model, choices)
    for name, weight in model.named_parameters():
        if name not in chosen and not name.startswith(f"{SCORE}."):
            weight.requires_grad_(False)
