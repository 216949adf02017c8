"""The seconds that a step takes. `docs/planning.md` explains each term."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.hardware.inventory import Inventory
from launcher.models.work import Work
from launcher.plan.estimate.memory import IMBALANCE, MemoryModel
from launcher.plan.estimate.rates import Rates, device_rates, network_rate
from launcher.plan.estimate.trace import Savings, Trace
from launcher.spec.schema import Spec


@dataclass(frozen=True)
class Constants:
    """How far real kernels and links fall short of a card's peak figures."""

    products: float
    """Large matrix products take this many times what the peak rate would allow."""
    reuse: float
    """And they read a byte for this many FLOPs, which holds back cards with little bandwidth for their rate."""
    attention: float
    """An attention kernel's FLOP, against a large product's."""
    memory: float
    """Other kernels take this many times what the peak bandwidth would allow."""
    launch: float
    """Seconds of the host's time for each kernel."""
    pcie: float
    """Collectives between GeForce cards pass through the host, and take this many times what PCIe would allow."""


# `benchmarks/time_published.py` fits the first. The second are from a profile, and a CPU's rate is measured.
CONSTANTS = {
    "cuda": Constants(products=1.01, reuse=500, attention=2.3, memory=1.2, launch=56e-6, pcie=12),
    "cpu": Constants(products=1.2, reuse=math.inf, attention=2, memory=1, launch=0, pcie=1),
}
RANGE = {"cuda": 1.3, "cpu": 1.5}
"""The real time is likely within this factor of the predicted one, either way."""
_LINK_SHARE = 0.7  # of NVLink's or the network's rate, as NCCL's tests usually show
_PEER_PCIE_SHARE = 0.3  # between cards that can reach each other's memory
_EXPOSED = 0.2  # of the shorter of computing and communicating, which overlap
_UPDATE_BYTES = 8  # the gradient is read for its norm, scaled, read and cleared; weights and moments go both ways
_HOST_BANDWIDTH = 40e9  # of a node, for an offloaded optimizer
_MLP_SHARE = 2 / 3  # of a block's matrices


@dataclass(frozen=True)
class Step:
    """An average step, and the pass that was traced for it."""

    spec: Spec
    inventory: Inventory
    memory: MemoryModel
    savings: Savings
    trace: Trace
    tokens: Sequence[int]
    """Each rank's micro-batch. The trace is of the smallest."""
    shares: Sequence[float]
    at_once: int = 1
    """The rollouts that a rank samples together, where there are any."""

    @property
    def example_tokens(self) -> float:
        data, sampling = self.memory.workload.data, self.memory.sampling
        if sampling:
            return sampling.mean_prompt + sampling.asked.share * sampling.asked.max_tokens
        return data.tokens / data.examples if data else self.memory.workload.longest

    @property
    def row_tokens(self) -> float:
        """Of what `train.global_batch_size` counts."""
        return self.memory.sampling.tokens_a_row if self.memory.sampling else self.example_tokens

    @property
    def total_tokens(self) -> float:
        train, example = self.spec.train, self.row_tokens
        return (train.global_batch_size or 0) * example or max(train.global_batch_tokens or 0, example)

    def _work_of_traced_pass(self) -> Work:
        workload, work, savings = self.memory.workload, self.trace.work, self.savings
        data, forward = workload.data, work.get("blocks", Work())
        again = savings.checkpointed / max(workload.facts.blocks, 1) + (_MLP_SHARE if savings.tiled else 0)
        # In the trace, every token is a target.
        targets = data.targets / data.tokens if data and data.targets and not self.memory.sampling else 1
        return forward * (1 + again) + work.get("head", Work()) * targets + work.get("rest", Work())

    def _pass_seconds(self, tokens: float, rates: Rates, constants: Constants) -> float:
        work, scale = self._work_of_traced_pass(), tokens / min(self.tokens)
        # Attention grows with an example's length, and the trace has the longest.
        attention = work.attention * self.example_tokens / self.memory.workload.longest * constants.attention
        flop = constants.products / rates.flops + (0 if rates.is_geforce else 1 / (constants.reuse * rates.memory))
        moved = (work.moved + work.thin) * scale + work.weights
        device = (work.products + attention) * scale * flop + moved * constants.memory / rates.memory
        return max(device, work.kernels * constants.launch)

    def _link(self, ranks: int, stride: int, rates: Rates, constants: Constants) -> float:
        """Bytes a second around a ring of that many ranks, each `stride` after the other."""
        over_pcie = 1 / constants.pcie if rates.is_geforce else _PEER_PCIE_SHARE
        inside = rates.peer_link * (_LINK_SHARE if rates.has_nvlink else over_pcie)
        per_node = self.inventory.nodes[0].ranks
        if ranks * stride <= per_node:
            return inside
        between = network_rate(self.spec, self.inventory) * _LINK_SHARE / min(stride, per_node)
        return min(between, inside) if stride < per_node else between

    def _collective(self, size: float, ranks: int, stride: int, rates: Rates, constants: Constants) -> float:
        """A gather or a scatter. An all-reduce is both."""
        return size * (1 - 1 / ranks) / self._link(ranks, stride, rates, constants)

    def _traffic(self, tokens: float, rates: Rates, constants: Constants) -> tuple[float, float]:
        """Seconds in each pass: of transfers that overlap its work, and of those that it waits for."""
        memory, layout, workload = self.memory, self.memory.layout, self.memory.workload
        mesh, scatters = layout.mesh, layout.preset.shards in ("gradients", "weights")
        experts, their_gradients = memory.spread_bytes
        overlapped = self._collective(2 * (memory.gathered_bytes - experts), mesh.shard, 1, rates, constants)
        if scatters:
            size = memory.gradient_bytes - their_gradients
            overlapped += self._collective(size, mesh.optimizer_shards, 1, rates, constants)
        own_experts = (2 * experts + their_gradients) / mesh.expert
        overlapped += self._collective(own_experts, mesh.shard // mesh.expert, mesh.expert, rates, constants)
        streamed = 2 * memory.gathered_bytes / mesh.shard if layout.offload == "all" else 0.0
        streamed /= 2 if layout.preset.uses_fsdp else 1  # its shards are pinned
        streamed += memory.gradient_bytes / mesh.optimizer_shards if layout.offload != "none" and scatters else 0
        hidden = tokens * workload.width * memory.compute_bytes
        overlapped += 2 * self.savings.offloaded * hidden / rates.host_link
        # Queries, keys, values and outputs: about three times the hidden states, each time that attention runs.
        exchanged = 3 * hidden * (2 * workload.facts.blocks + self.savings.checkpointed)
        sharing = (
            min(mesh.context, self.inventory.nodes[0].ranks) if mesh.context > self.inventory.nodes[0].ranks else 1
        )
        waited = sharing * self._collective(exchanged, mesh.context, 1, rates, constants)
        # There and back, in each pass over a layer. In an all-to-all, each rank of a node sends over its network.
        passes = 2 + self.savings.checkpointed / max(workload.facts.blocks, 1) + self.savings.tiled
        routed = 2 * passes * IMBALANCE * sum(memory.routed_bytes(tokens))
        routed *= self.inventory.nodes[0].ranks if mesh.expert > self.inventory.nodes[0].ranks else 1
        waited += self._collective(routed, mesh.expert, 1, rates, constants)
        return overlapped, waited + 2 * streamed / rates.host_link  # memory that is not pinned has half the rate

    def _update_seconds(self, rates: Rates, constants: Constants) -> tuple[float, float]:
        """The optimizer's, and those of what is exchanged once a step."""
        memory, layout = self.memory, self.memory.layout
        mesh, state = layout.mesh, 2 * memory.checkpoint_bytes + _UPDATE_BYTES / 2 * memory.gradient_bytes
        state /= mesh.optimizer_shards
        if layout.offload == "none":
            update = state * constants.memory / rates.memory
        else:
            update = state * self.inventory.nodes[0].ranks / _HOST_BANDWIDTH
        rounds = 1 if layout.preset.shards == "gradients" else 2  # ZeRO-2 has scattered already
        size = rounds * memory.gradient_bytes / mesh.shard
        return update, self._collective(size, mesh.replicate, mesh.shard, rates, constants)

    def _rank_seconds(self, share: float, budget: int, rates: Rates, constants: Constants) -> float:
        context = self.memory.layout.mesh.context
        tokens = max(self.total_tokens * share, self.example_tokens / context)  # with too few examples, others idle
        if self.memory.workload.data is None:  # all are equally long
            budget -= budget % math.ceil(self.example_tokens / context)
        passes = math.ceil(tokens / max(budget, 1) - 1e-3)
        computing = self._pass_seconds(tokens / passes, rates, constants)
        overlapped, waited = self._traffic(tokens / passes, rates, constants)
        update, once = self._update_seconds(rates, constants)

        def together(transfers: float) -> float:
            return max(computing, transfers) + _EXPOSED * min(computing, transfers) + waited

        return (passes - 1) * together(overlapped) + together(overlapped + once) + update

    def seconds(self, constants: Constants | None = None) -> float:
        """The slowest rank's."""
        constants = constants or CONSTANTS[self.inventory.device_type]
        rates = device_rates(self.spec, self.inventory, self.memory.layout.precision)
        ranks = set(zip(self.shares, self.tokens, rates, strict=True))
        updates = self.memory.sampling.asked.updates if self.memory.sampling else 1
        return updates * max(self._rank_seconds(*rank, constants) for rank in ranks) + self.sampling_seconds()

    def sampling_seconds(self) -> float:
        """Every rank samples equally many prompts, so the slowest sets the time."""
        sampling, layout, constants = self.memory.sampling, self.memory.layout, CONSTANTS[self.inventory.device_type]
        if sampling is None:
            return 0.0
        forward = self.trace.work.get("blocks", Work())
        flops = constants.products * (forward.products / min(self.tokens) + 2 * sampling.width * sampling.vocabulary)
        rollouts = sampling.rollouts_a_rank(self.spec.train.global_batch_size or 1, self.inventory.world_size)
        return max(
            sampling.seconds(rollouts, self.at_once, rates, flops, forward.kernels * constants.launch)
            + self._collective(sampling.weights_bytes(layout), layout.mesh.shard, 1, rates, constants)
            for rates in set(device_rates(self.spec, self.inventory, layout.precision))
        )
