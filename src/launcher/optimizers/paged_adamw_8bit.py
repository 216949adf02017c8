"""8-bit AdamW whose state CUDA moves to host RAM when the card is full."""

from collections.abc import Iterator
from typing import Any

from launcher.mesh import Mesh
from launcher.optimizers.adamw_8bit import AdamW8bit, with_exact_groups


class PagedAdamW8bit(AdamW8bit):
    """The same, with state that CUDA can page out to host RAM."""

    def build(self, groups: list[dict[str, Any]], betas: tuple[float, float]) -> Any:
        from bitsandbytes import optim

        if not groups[0]["params"][0].is_cuda:
            return super().build(groups, betas)
        return with_exact_groups(optim.PagedAdamW8bit)(groups, lr=0.0, betas=betas)

    def warnings(self, device_type: str, mesh: Mesh) -> Iterator[str]:
        if device_type == "cpu":
            yield "Paging needs CUDA, so on the CPU paged_adamw_8bit is plain adamw_8bit."
        yield from super().warnings(device_type, mesh)
