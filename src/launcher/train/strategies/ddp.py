"""A whole copy on each device, and one all-reduce a step."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from launcher.mesh import DDP
from launcher.train.strategies.native import Native


class Ddp(Native):
    """torch's DistributedDataParallel."""

    passes = 0

    def wrap(self) -> None:
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # in torch 2.13
        own_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self.module = DistributedDataParallel(
            self.root,
            gradient_as_bucket_view=True,
            init_sync=False,  # every rank loaded the same weights, which the placement proof checks
            find_unused_parameters=self.may_skip_parameters,
            **own_buffers,
        )
        self.start_optimizer()

    # DDP lays out its buckets anew for the second pass. Gradients must hold none of the old ones then, and must move
    # into the new ones at once, or they would exist twice.
    def syncing(self, last: bool) -> AbstractContextManager[Any]:
        self.passes += 1
        return nullcontext() if last or self.passes <= 2 else self.module.no_sync()

    def clear_gradients(self) -> None:
        if self.passes == 1:
            self.root.zero_grad(set_to_none=True)
        super().clear_gradients()

    def measured_name(self) -> str:
        return DDP.name if isinstance(self.module, DistributedDataParallel) else type(self.module).__name__
