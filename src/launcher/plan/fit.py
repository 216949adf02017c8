"""For one layout: the largest micro-batches and the least checkpointing and offloading that fit."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from launcher.errors import Refusal
from launcher.hardware.cards import relative_speeds
from launcher.hardware.inventory import Inventory, Node
from launcher.plan.estimate.memory import MemoryModel, Parts
from launcher.plan.estimate.sampling import MOST_AT_ONCE
from launcher.plan.estimate.time import Step
from launcher.plan.estimate.trace import NO_TRACE, Savings, Trace
from launcher.plan.fusions import planned_fusions
from launcher.plan.layout import Layout
from launcher.plan.workload import Pass, Workload
from launcher.spec.schema import Spec

T = TypeVar("T", int, float)

# Tokens in a pass: beyond the first a device gains little, and below the second it idles more than checkpointing costs.
_AMPLE = {"cuda": 8192, "cpu": 384}
_BUSY = {"cuda": 1024, "cpu": 128}
_SIZES_TRIED = 32
LONG = _AMPLE["cuda"]
"""Beyond this many tokens in an example, a share of one is enough to keep a device busy."""


@dataclass(frozen=True)
class Fit:
    """The best that one layout can do, with a list entry for each rank. `fits` says whether that is enough."""

    memory: MemoryModel
    savings: Savings
    tokens: list[int]
    parts: list[Parts]
    capacities: list[int]
    needs: list[int]
    """Each rank's peak and headroom."""
    host_parts: Parts
    host_capacity: int | None
    trace: Trace
    traced: Pass
    one_pass: bool
    shares: list[float]
    """Of each step's tokens."""

    @property
    def layout(self) -> Layout:
        return self.memory.layout

    @property
    def tightest(self) -> int:
        return max(range(len(self.needs)), key=lambda rank: self.needs[rank] - self.capacities[rank])

    @property
    def fits_devices(self) -> bool:
        return self.needs[self.tightest] <= self.capacities[self.tightest]

    @property
    def fits_host(self) -> bool:
        return self.host_capacity is None or sum(self.host_parts.values()) <= self.host_capacity

    @property
    def fits(self) -> bool:
        return self.fits_devices and self.fits_host


def speeds(spec: Spec, inventory: Inventory) -> list[float]:
    if stated := spec.hardware.speeds:
        return [stated[rank % len(stated)] for node in inventory.nodes for rank in range(node.ranks)]
    return relative_speeds(inventory.cards) or [1.0] * inventory.world_size


def least_in_group(values: Sequence[T], context: int) -> list[T]:
    """For each rank. Those of a context group hold equal slices, so the weakest sets their size and pace."""
    return [min(values[rank - rank % context :][:context]) for rank in range(len(values))]


def tilings(spec: Spec, workload: Workload) -> list[bool]:
    """Whether MLPs may run whole, and whether in tiles, in that order."""
    asked = spec.memory.tiled_mlp
    if asked is True and workload.tiling_fault:
        raise Refusal(f"memory.tiled_mlp=true cannot be done: {workload.tiling_fault}.", "Use memory.tiled_mlp=auto.")
    if asked != "auto":
        return [asked]
    return [False] if workload.tiling_fault else [False, True]


class Fitter:
    """Tokens are those on one device: a context group's micro-batch has that many for each of its ranks."""

    def __init__(self, spec: Spec, inventory: Inventory, workload: Workload, layout: Layout, tiled: bool) -> None:
        self.spec, self.inventory, self.workload, self.layout, self.tiled = spec, inventory, workload, layout, tiled
        self.context = layout.mesh.context
        self.sampling, train = workload.sampling(inventory.device_type), spec.train
        self.memory = MemoryModel(
            workload, layout, train.chosen_optimizer, inventory.device_type, train.exact_embedding_state, self.sampling
        )
        self.examples_a_step = (train.global_batch_size or 0) * (
            self.sampling.asked.group_size if self.sampling else workload.examples_a_row
        )
        cards = inventory.cards
        flash = bool(cards) and min(card.capability for card in cards) >= (8, 0) and spec.speed.flash_attention
        fused = planned_fusions(spec, inventory.device_type, layout.preset, workload.fusions)
        self.traced = Pass(
            0,
            layout.computes_on_masters,
            self.context,
            tiled,
            flash and workload.packing and layout.precision != "fp32",
            fused,
            bool(spec.model.media) and layout.mesh.calls_towers_in_lockstep(spec.model.train_towers),
        )
        self.capacities = [capacity for node in inventory.nodes for capacity in self._capacities(node)]
        self.smallest, self.largest = self._token_range()

    def _capacities(self, node: Node) -> list[int]:
        """CPU ranks, and cards with unified memory, have what the processes leave of the host's RAM."""
        host, ram = self.memory.host(node.ranks, 0), node.ram_bytes or 0
        if not node.cards:
            return [max(0, ram - host["processes"]) // node.ranks] * node.ranks
        left_over = max(0, ram - sum(host.values())) // node.ranks
        return [left_over if card.unified else card.free_bytes for card in node.cards]

    def _token_range(self) -> tuple[int, int]:
        train, pinned = self.spec.train, self.spec.memory.micro_batch_tokens
        longest = math.ceil(self.workload.longest / self.context)
        rates = least_in_group(speeds(self.spec, self.inventory), self.context)[:: self.context]
        share = max(rates) / sum(rates)
        if train.global_batch_size:
            useful = math.ceil(self.examples_a_step * share) * longest
        else:
            useful = math.ceil((train.global_batch_tokens or 0) * share / self.context) + (longest if share < 1 else 0)
        if pinned != "auto":
            return (max(longest, min(pinned, useful)),) * 2
        ample = _AMPLE[self.inventory.device_type] if self.workload.sizes_are_tokens else useful
        if self.sampling and self.sampling.shares_prompts:  # so that a long prompt has room for its rollouts
            ample += 2 * self.sampling.longest_prompt
        return longest, max(longest, min(useful, ample))

    def _trace(self, tokens: int) -> Trace:
        def traced(size: int) -> Trace:
            return self.workload.trace(self.traced._replace(tokens=size))

        if tokens in (self.smallest, self.largest):
            return traced(tokens)
        share = (tokens - self.smallest) / (self.largest - self.smallest)
        return traced(self.smallest).towards(traced(self.largest), share, self.workload.chunked_loss)

    def _need(self, parts: Parts) -> int:
        return sum(parts.values()) + self.memory.headroom(parts)

    def _is_one_pass(self, tokens: int) -> bool:
        """Whether under FSDP, which frees gradients after each step, no step can need a second micro-batch."""
        batch, layout = self.examples_a_step, self.layout
        if self.sampling:  # rollouts are dealt out in families, and not one by one
            return False
        are_alike = len(set(self.capacities)) == len(set(speeds(self.spec, self.inventory))) == 1
        if not (batch and are_alike and layout.preset.uses_fsdp and layout.offload == "none" and self.workload.packing):
            return False
        return tokens * self.context >= math.ceil(batch / layout.mesh.data_groups) * self.workload.longest

    def _parts(self, tokens: int, savings: Savings) -> Parts:
        return self.memory.device(self._trace(tokens), savings, self._is_one_pass(tokens), tokens)

    def _shares(self, tokens: list[int]) -> list[float]:
        rates = least_in_group(speeds(self.spec, self.inventory), self.context)
        if self.layout.mesh.shard > 1 and not self.spec.hardware.speeds:
            # Sharded ranks wait for each other in every pass, so each takes what its memory and speed allow in one.
            pass_time = max(tokens) / max(rates)
            rates = [min(own, rate * pass_time) for own, rate in zip(tokens, rates, strict=True)]
        total = sum(rates)
        return [rate / total for rate in rates]

    def step(self, tokens: list[int], savings: Savings) -> Step:
        """Tiles are traced only in part, so work is counted without them."""
        whole = Fitter(self.spec, self.inventory, self.workload, self.layout, False) if self.tiled else self
        trace, shares = whole._trace(min(tokens)), self._shares(tokens)
        return Step(self.spec, self.inventory, self.memory, savings, trace, tokens, shares, self._at_once())

    def _sampling_parts(self, at_once: int) -> Parts:
        return {name: round(value) for name, value in self.memory.while_sampling(at_once).items()}

    def _at_once(self) -> int:
        """How many rollouts of full length the cache is made for: all of a rank's, or as many as fit, or one."""
        if not self.sampling:
            return 1
        wanted = self.sampling.rollouts_a_rank(self.spec.train.global_batch_size or 1, self.inventory.world_size)

        def is_too_many(count: int) -> bool:
            return self._need(self._sampling_parts(count)) > min(self.capacities)

        return max(1, bisect_left(range(1, min(wanted, MOST_AT_ONCE) + 1), True, key=is_too_many))

    def least(self) -> int:
        """What a device needs with the smallest micro-batch, and all checkpointing and offloading that is allowed."""
        memory, cards = self.spec.memory, self.inventory.cards
        checkpointed = 0 if memory.activation_checkpointing is False else self.workload.facts.blocks
        offloads = memory.activation_offload is True or (memory.activation_offload == "auto" and bool(cards))
        return self._need(
            self._parts(self.smallest, Savings(checkpointed, checkpointed if offloads else 0, self.tiled))
        )

    def _fits(self, tokens: int, savings: Savings, capacity: int) -> bool:
        return self._need(self._parts(tokens, savings)) <= capacity

    def state_fits(self) -> bool:
        """A quick test that needs no trace."""
        return self._need(self.memory.device(NO_TRACE, Savings())) <= min(self.capacities)

    def _checkpointed(self) -> int:
        blocks, wanted = self.workload.facts.blocks, self.spec.memory.activation_checkpointing
        if wanted != "auto":
            return blocks if wanted else 0

        def fits(tokens: int, count: int) -> bool:
            return self._fits(tokens, Savings(count), min(self.capacities))

        if fits(self.largest, 0):
            return 0
        busy = _BUSY[self.inventory.device_type] if self.workload.sizes_are_tokens else 1
        for tokens in (min(max(busy, self.smallest), self.largest), self.smallest):
            count = bisect_left(range(blocks + 1), True, key=lambda count: fits(tokens, count))
            if count <= blocks:
                return count
        return blocks

    def _savings(self, may_offload: bool) -> Savings:
        blocks, wanted = self.workload.facts.blocks, self.spec.memory.activation_offload
        if wanted is True:
            return Savings(blocks, blocks, self.tiled)
        checkpointed, cards = self._checkpointed(), self.inventory.cards
        host_is_apart = bool(cards) and not any(card.unified for card in cards)
        if not (wanted == "auto" and may_offload and host_is_apart and checkpointed == blocks):
            return Savings(checkpointed, 0, self.tiled)

        def fits(count: int) -> bool:
            return self._fits(self.smallest, Savings(blocks, count), min(self.capacities))

        return Savings(blocks, bisect_left(range(blocks), True, key=fits), self.tiled)

    def _tokens(self, savings: Savings, capacity: int) -> int:
        if savings.offloaded and self.spec.memory.activation_offload == "auto":
            return self.smallest  # more would take host RAM too
        if self._fits(self.largest, savings, capacity):
            return self.largest
        step = math.ceil((self.largest - self.smallest) / _SIZES_TRIED) or 1
        busy = min(max(_BUSY[self.inventory.device_type], self.smallest), self.largest)
        sizes = sorted({*range(self.smallest, self.largest, step), busy}, reverse=True)
        return next((tokens for tokens in sizes if self._fits(tokens, savings, capacity)), self.smallest)

    def fit(self, may_offload: bool) -> Fit:
        """The best that this layout can do, which may still be too large."""
        savings = self._savings(may_offload)
        by_capacity = {capacity: self._tokens(savings, capacity) for capacity in set(self.capacities)}
        tokens = least_in_group([by_capacity[capacity] for capacity in self.capacities], self.context)
        traces = {each: self._trace(each) for each in set(tokens)}
        by_tokens = {each: self._parts(each, savings) for each in traces}
        sampling = [self._sampling_parts(self._at_once())] if self.sampling else []
        parts = [max([by_tokens[each], *sampling], key=self._need) for each in tokens]
        needs, hosts, first = [self._need(each) for each in parts], [], 0
        for node in self.inventory.nodes:
            ranks = slice(first, first := first + node.ranks)
            offloaded = sum(traces[each].on_host(savings.offloaded) for each in tokens[ranks])
            hosts.append((self.memory.host(node.ranks, sum(needs[ranks]), offloaded), node.ram_bytes))
        host_parts, host_capacity = max(hosts, key=lambda host: sum(host[0].values()) - (host[1] or 0))
        return Fit(
            self.memory,
            savings,
            tokens,
            parts,
            self.capacities,
            needs,
            host_parts,
            host_capacity,
            traces[min(tokens)],
            self.traced,
            self._is_one_pass(min(tokens)),
            self._shares(tokens),
        )
