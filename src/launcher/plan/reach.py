"""For a job that does not fit: the longest examples that would, and the fewest GPUs that would hold these."""

from bisect import bisect_left

from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory
from launcher.plan.search import can_fit
from launcher.plan.workload import Workload
from launcher.spec.schema import Spec

_SHORTEST = 100
_GPUS_A_NODE, _MOST_GPUS = 8, 256


def longest_that_fits(spec: Spec, inventory: Inventory, workload: Workload) -> int | None:
    """A `data.max_length`, to two digits."""
    sequences, sampled = workload.sequences or 1, workload.sampled_tokens
    round_lengths = [digits * 10**power for power in range(1, 7) for digits in range(10, 100)]
    lengths = [each for each in round_lengths if _SHORTEST <= each < (workload.longest - sampled) // sequences]

    def is_too_long(length: int) -> bool:
        return not can_fit(spec, inventory, workload.shortened(length * sequences + sampled))

    fitting = bisect_left(lengths, True, key=is_too_long)
    return lengths[fitting - 1] if fitting else None


def _grown(inventory: Inventory, gpus: int) -> Inventory:
    """Of the smallest card, in nodes with the first one's RAM. A lone machine is filled up before others join it."""
    first, card = inventory.nodes[0], min(inventory.cards, key=lambda each: each.free_bytes)
    per_node = first.ranks if len(inventory.nodes) > 1 else min(gpus, max(_GPUS_A_NODE, first.ranks))
    node = first.model_copy(update={"ranks": per_node, "cards": (card,) * per_node})
    return inventory.model_copy(update={"nodes": (node,) * -(-gpus // per_node)})


def fewest_gpus(spec: Spec, inventory: Inventory, workload: Workload) -> Inventory | None:
    """Among the powers of two."""
    gpus = 2 ** inventory.world_size.bit_length()
    while inventory.cards and gpus <= _MOST_GPUS:
        try:
            if can_fit(spec, grown := _grown(inventory, gpus), workload):
                return grown
        except Refusal:  # a pinned choice does not suit this many
            pass
        gpus *= 2
    return None
