"""Expert parallelism: each rank of a group keeps some of a layer's experts, and every token travels to its experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _all_to_all(rows: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    outputs = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(outputs, rows.contiguous(), received, sent, group=group)
    return outputs


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
        ctx.way_back = sent, received, group
        return _all_to_all(rows, received, sent, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(grads[0], *ctx.way_back), None, None, None


@dataclass(frozen=True)
class ExpertGroup:
    """The ranks that share a layer's experts, in order and equally. `models/experts.py` finds it on the layer."""

    group: Any

    def own(self, experts: int) -> slice:
        count = experts // self.group.size()
        return slice(self.group.rank() * count, (self.group.rank() + 1) * count)

    def run(self, rows: Tensor, ends: Tensor, compute: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        """`rows` are sorted by expert, and each one's end at `ends`. Returns their outputs, in that order.

        `compute` gets the rows of this rank's experts from all ranks, with each one's expert, and their ends.
        """
        ranks, counts = self.group.size(), ends.diff(prepend=ends.new_zeros(1))
        evenly = [len(counts) // ranks] * ranks
        arriving = _all_to_all(counts, evenly, evenly, self.group)
        # The one wait for the device in a layer, as the sizes of the exchange have to be known.
        sent, received = torch.stack([counts, arriving]).view(2, ranks, -1).sum(dim=2).tolist()
        arrived = _Exchange.apply(rows, received, sent, self.group)
        own = torch.arange(len(counts) // ranks, device=rows.device)
        owners = own.repeat(ranks).repeat_interleave(arriving.long(), output_size=len(arrived))
        if not len(arrived):  # the grouped products take no empty input, and every weight needs a gradient
            arrived, owners = torch.cat([arrived, arrived.new_zeros(1, rows.shape[1])]), own[:1]
        owners, order = owners.sort(stable=True)
        arrived = arrived.index_select(0, order)
        outputs = compute(arrived, owners, torch.searchsorted(owners, own, right=True, out_int32=True))
        outputs = outputs.index_select(0, order.argsort()[: sum(received)])
        returned: Tensor = _Exchange.apply(outputs, sent, received, self.group)
        return returned
