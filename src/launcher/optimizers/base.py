"""What the planner, the strategies and the checkpoints ask of an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

from launcher.mesh import Mesh

PORTABLE = "portable"
EXACT_STATE = "exact_state"
"""Set in a parameter group whose state an 8-bit optimizer is to keep in 32 bits."""


class Matrix(NamedTuple):
    """A block's weight matrix, or a stack of them."""

    shard: Any
    """This rank's rows, which may be none."""
    rows: slice
    gather: Callable[[Any], Any]
    """From a tensor like the shard to the whole. Every rank must call it."""


class Optimizer(ABC):
    """It is given each rank's shards of the parameters. An update that is not elementwise needs `take_matrices`."""

    moments: ClassVar[tuple[str, ...]] = ()
    """Its state's keys, where each is shaped like the parameter and starts at zero. A checkpoint holds these by the
    parameter's name, so they resume on any hardware."""
    matrix_moments: ClassVar[tuple[str, ...]] = ()
    """Where it updates the blocks' matrices whole, the moments that those have instead."""
    opaque_format: ClassVar[str | None] = None
    """Otherwise, a name for its state, which is saved by position and resumes only on the same mesh."""
    can_offload: ClassVar[bool] = True
    largest_tensor: ClassVar[int | None] = None
    cpu_scratch_bytes: ClassVar[int] = 0
    """For each element of the tensor that it is updating on a CPU."""
    smaller: ClassVar[str | None] = None
    """The optimizer to suggest when this one does not fit."""
    variation: ClassVar[str | None] = None
    """What makes its result depend on the hardware."""

    @abstractmethod
    def build(self, groups: list[dict[str, Any]], betas: tuple[float, float]) -> Any:
        """A `torch.optim.Optimizer` over these parameter groups. The loop sets their `lr` for each step."""

    def take_matrices(self, optimizer: Any, matrices: list[Matrix], dtype: Any) -> None:  # noqa: B027
        """Called with what `build` made, if there are `matrix_moments`. `dtype` is the one to compute in."""

    def state_bytes(self, elements: int, exact_elements: int, element_bytes: int) -> float:
        """Of one whole copy, for parameters of `element_bytes` each. The exact elements' state is never quantised."""
        return len(self.moments) * element_bytes * elements

    def warnings(self, device_type: str, mesh: Mesh) -> Iterator[str]:
        if self.opaque_format and mesh.optimizer_shards > 1:
            yield (
                f"Sharded {self.opaque_format} optimizer state can be resumed only with this strategy and number of "
                "devices."
            )

    def state_layout(self, mesh: Mesh) -> str:
        """A checkpoint's state can be loaded where this is the same."""
        if not self.opaque_format:
            return PORTABLE
        if mesh.preset.shards == "nothing":
            return f"{self.opaque_format} under single or ddp"
        # In between, a rank has other experts than plain FSDP gives it.
        split = f", with parallel.expert={mesh.expert}" if 1 < mesh.expert < mesh.shard else ""
        return f"{self.opaque_format} under {mesh.preset.name} on {mesh.world_size} devices{split}"

    def shares_state_with(self, other: "Optimizer") -> bool:
        return type(self) is type(other) or (bool(self.opaque_format) and self.opaque_format == other.opaque_format)
