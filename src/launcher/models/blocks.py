"""A model's repeated blocks: the units that are loaded, sharded and checkpointed one at a time."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from torch import nn

# Of a tiled MLP. A count rather than a size, since ZeRO-3 gathers weights at every call and all ranks must make equally
# many.
TILES = 8


def _kind(module: nn.Module) -> object:
    """Single layers are alike only in the same shape: a stem and a head are no stack."""
    return type(module), tuple(parameter.shape for parameter in module.parameters(recurse=False))


def _candidates(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(map(_kind, module.children()))
    for name, child in module.named_children():
        callable_alone = not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
        repeated = kinds[_kind(child)] > 1 or isinstance(module, nn.ModuleList)
        if is_stack and repeated and callable_alone and next(child.parameters(), None) is not None:
            yield prefix + name, child
        else:
            yield from _candidates(child, f"{prefix}{name}.")


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost members of the model's stacks, but for those that share a parameter with something else."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    found = {}
    for name, block in _candidates(model, ""):
        inside = Counter(id(parameter) for _, parameter in block.named_parameters(remove_duplicate=False))
        if all(uses[key] == count for key, count in inside.items()):
            found[name] = block
    return found


def trained_blocks(blocks: dict[str, nn.Module]) -> list[nn.Module]:
    """Blocks that a gradient passes through: in each stack, from the first trainable one on."""
    reached, found = set(), []
    for name, block in blocks.items():
        stack = name.rpartition(".")[0]
        if stack in reached or any(parameter.requires_grad for parameter in block.parameters()):
            reached.add(stack)
            found.append(block)
    return found


def block_matrices(model: nn.Module, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Of these parameters, the blocks' matrices and stacks of experts."""
    inside = tuple(f"{name}." for name in find_blocks(model))
    return [
        name
        for name, shape in shapes.items()
        if name.startswith(inside)
        and "bias" not in name
        and (len(shape) == 2 or (len(shape) == 3 and "expert" in name))
    ]
