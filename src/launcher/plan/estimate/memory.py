"""Peak bytes on a device, in host RAM and on disk. `docs/planning.md` explains each term."""

from dataclasses import dataclass
from functools import cached_property

from launcher.data.media.read_ahead import AHEAD
from launcher.models.blocks import TILES
from launcher.models.loading.place import DTYPES
from launcher.optimizers import Optimizer
from launcher.plan.estimate.sampling import VLLM_RAM, SamplingLoad
from launcher.plan.estimate.trace import Savings, Trace
from launcher.plan.layout import Layout
from launcher.plan.skeleton import Unit
from launcher.plan.workload import Workload
from launcher.plan.zero_sizes import bucket_elements, sub_group_elements
from launcher.spec.schema import DeviceType
from launcher.units import GIB

Parts = dict[str, int]

FRAGMENTATION = 0.08
IMBALANCE = 1.5
"""Under expert parallelism: the busiest rank's tokens over the average, in a layer."""
_HEAP_HOLES = 1.5  # of a pass's tensors: glibc reuses their aligned blocks badly
_CUDA_CONTEXT, _NCCL = 0.6 * GIB, 0.5 * GIB
PROCESS_BYTES = round(0.6 * GIB)
_WORKER_RAM = {"cpu": PROCESS_BYTES, "cuda": 1.25 * GIB}
_LAUNCHER_RAM = 0.8 * GIB  # this process and torchrun
CHECKPOINT_FILE_BYTES = GIB // 2
SHARD_BYTES = GIB
"""Of an export's files, each of which is in RAM while it is written."""
EXCERPTS, EXCERPT_TOKENS = 8, 48
"""What the proof of a result runs: little, since that is on a CPU at any size of model."""


def _whole(parts: dict[str, float]) -> Parts:
    return {name: round(value) for name, value in parts.items()}


@dataclass(frozen=True)
class MemoryModel:
    """Prices one workload under one layout: `device` for a rank, `host` for a node, and `disk`."""

    workload: Workload
    layout: Layout
    optimizer: Optimizer
    device_type: DeviceType
    exact_embeddings: bool = True
    """Whether an 8-bit optimizer keeps their state in 32 bits."""
    sampling: SamplingLoad | None = None

    @property
    def compute_bytes(self) -> int:
        return DTYPES[self.layout.precision].itemsize

    @property
    def _master(self) -> int:
        return 2 if self.layout.precision == "bf16_pure" else 4

    @property
    def _trained(self) -> int:
        return self.workload.facts.trainable

    @property
    def _largest_trained(self) -> int:
        return max(unit.largest_trained for unit in self.workload.units)

    @property
    def _stage(self) -> int:
        return self.layout.preset.zero_stage

    @property
    def _on_cpu(self) -> bool:
        return self.device_type == "cpu"

    @property
    def _copies(self) -> int:
        """Of a buffer during a collective: gloo works on a copy, and NCCL in place."""
        return 2 if self._on_cpu else 1

    @property
    def _moments(self) -> float:
        """Bytes of optimizer state in one whole copy. ZeRO joins small tensors into large ones."""
        small = 0 if self._stage else sum(unit.small_trained for unit in self.workload.units)
        small += sum(unit.trained_embeddings for unit in self.workload.units) if self.exact_embeddings else 0
        in_matrices = sum(unit.trained for unit in self.workload.blocks) if self.optimizer.matrix_moments else 0
        of_matrices = in_matrices * len(self.optimizer.matrix_moments) * self._master
        return of_matrices + self.optimizer.state_bytes(self._trained - in_matrices, small, self._master)

    @cached_property
    def _resident(self) -> tuple[dict[str, float], float]:
        """What a rank holds all the time: on its device by part, and offloaded to the host."""
        layout, units, trained = self.layout, self.workload.units, self._trained
        stage, shards = self._stage, layout.mesh.optimizer_shards
        working = self.compute_bytes if stage else self._master
        weights = (sum(unit.frozen_bytes for unit in units) + trained * working) / layout.mesh.shard
        gradients = trained * working / (1 if stage == 1 else shards)
        fp32_copy = 4 * trained / shards if stage else 0  # ZeRO's masters; when it offloads, their gradients too
        are_own_masters = stage == 3 and working == 4 and layout.offload == "none"
        optimizer = self._moments / shards + (0 if are_own_masters else fp32_copy)
        offloaded = 0.0
        if layout.offload != "none":
            offloaded, optimizer = optimizer + fp32_copy, 0
            if stage != 1:
                offloaded, gradients = offloaded + gradients, 0
            if stage in (1, 2):
                offloaded += trained * working / shards  # where new weights wait to be copied back
                optimizer = self._largest_trained * working  # gradients cross through a buffer on each side
                offloaded += optimizer
        if layout.offload == "all":
            offloaded, weights = offloaded + weights, 0
        weights += sum(unit.unsharded_bytes for unit in units)
        if self._on_cpu:  # the host is the device
            optimizer, offloaded = optimizer + offloaded, 0
        sampler = {"sampler": self.sampling.idle_bytes} if self.sampling else {}
        return {"weights": weights, "gradients": gradients, "optimizer": optimizer, **sampler}, offloaded

    def _gathered(self, unit: Unit) -> float:
        return unit.frozen_bytes + unit.trained * self.compute_bytes

    @cached_property
    def gathered_bytes(self) -> float:
        """All the weights, as they travel between ranks."""
        return sum(map(self._gathered, self.workload.units))

    @cached_property
    def spread_bytes(self) -> tuple[float, float]:
        """Of those and of the gradients, the experts' that expert parallelism keeps in place."""
        units = self.workload.units if self.layout.mesh.expert > 1 else []
        trained = sum(unit.trained_experts for unit in units)
        return sum(unit.frozen_expert_bytes for unit in units) + trained * self.compute_bytes, trained * self._master

    def routed_bytes(self, tokens: float) -> list[float]:
        """What so many tokens send to each layer's experts on other ranks, and get back."""
        layers = self.workload.expert_layers if self.layout.mesh.expert > 1 else []
        return [tokens * vars(each).get("routed_width", 0) * self.compute_bytes for each in layers]

    @property
    def gradient_bytes(self) -> int:
        return self._trained * (self.compute_bytes if self._stage else self._master)

    def headroom(self, parts: Parts) -> int:
        peak = sum(parts.values())
        if self._on_cpu:
            return int(peak * FRAGMENTATION + (parts["activations"] + parts["logits"]) * _HEAP_HOLES)
        communication = _NCCL if self.layout.mesh.world_size > 1 else 0
        # FSDP's collectives have streams of their own, and torch lends no other stream the memory that they have freed.
        pools = max(*self._buffers.values(), parts["buffers"]) - parts["buffers"] if self.layout.preset.uses_fsdp else 0
        return int(_CUDA_CONTEXT + communication + pools + peak * FRAGMENTATION)

    @cached_property
    def _buffers(self) -> dict[str, float]:
        """Communication buffers in each phase of a step."""
        buffers: dict[str, float] = {}
        if self.layout.preset.uses_fsdp:
            buffers = self._fsdp_buffers()
        elif self._stage:
            buffers = self._zero_buffers()
        if self.optimizer.matrix_moments:  # an update, its gathered copy, and two iterates
            whole = 4 * self._master * max((unit.largest_trained for unit in self.workload.blocks), default=0)
            buffers["update"] = max(buffers.get("update", 0), whole)
        if self._on_cpu:
            tensor = (self._trained if self._stage else self._largest_trained) / self.layout.mesh.optimizer_shards
            buffers["update"] = buffers.get("update", 0) + self.optimizer.cpu_scratch_bytes * tensor
        return buffers

    def _fsdp_buffers(self) -> dict[str, float]:
        root, blocks, shards, copies = self.workload.root, self.workload.blocks, self.layout.mesh.shard, self._copies
        # Experts that no other rank has a part of are not gathered. They are copied, for the block in use.
        peers = self.layout.mesh.expert
        own = self.spread_bytes[0] / peers / max(len(self.workload.expert_layers), 1) if peers == shards else 0
        blocks = [unit.beside_peers(peers) for unit in blocks]
        block = max(map(self._gathered, blocks), default=0) - own
        trained = max((unit.trained for unit in blocks), default=0)
        whole_root, root_grads = self._gathered(root), root.trained * self.compute_bytes
        scatter, root_scatter = trained * self._master, root.trained * self._master
        # The block in use, the next one's gather, and the previous one's gradients still being scattered.
        computing = 2 * block + scatter + trained * self.compute_bytes
        # While a gather runs, gloo holds its copy and has finished the scatter. NCCL's scatter runs on beside it.
        gathering = 3 * block if self._on_cpu else 2 * block + scatter
        scattering = block + scatter * (copies + 1 / shards)
        return {
            "gather": 2 * whole_root + block * copies,
            "forward": whole_root + own + block * (2 + copies),
            "loss": whole_root + own + block,
            "blocks": whole_root + root_grads + own + max(computing, gathering),
            "scatter": whole_root + root_grads + scattering,
            "tail": whole_root + root_grads + scatter,
            "update": max(root_grads + root_scatter, root_scatter * (copies + 1 / shards)) + scatter,
        }

    def _zero_buffers(self) -> dict[str, float]:
        compute, offloads = self.compute_bytes, self.layout.offload != "none"
        bucket, largest = bucket_elements(self._trained) * compute, self._largest_trained * compute
        # The bucket and the gradients that wait for it. A tensor that is too large for it is reduced from a copy.
        reducing = bucket + max(bucket, largest) * (1.5 if self._on_cpu else 1)
        updated = self._trained / self.layout.mesh.world_size
        updated = min(updated, sub_group_elements()) if self._stage == 3 else updated
        before_cast = compute if compute < 4 else 0
        flat_gradient = 0 if offloads else updated * (4 + before_cast)
        if self._stage < 3:
            reducing += 0 if offloads else updated * compute  # a pass's gradients, before they are added up
            return {"loss": bucket, "blocks": reducing, "tail": reducing, "update": flat_gradient}
        block = max(map(self._gathered, self.workload.blocks), default=0)
        head = self.workload.root.largest * compute
        # Two blocks may be live, and a gather holds its buffer beside the weights that it fills.
        gathering = max(block * (3 + self._copies), 2 * head + block)
        phases = {"forward": gathering, "loss": head + block, "blocks": reducing + 3 * block, "tail": reducing + head}
        return {phase: bucket + size for phase, size in (phases | {"update": flat_gradient}).items()}

    def device(self, trace: Trace, savings: Savings, one_pass: bool = False, tokens: int = 0) -> Parts:
        """The parts of the highest phase of loading, the passes and the update."""
        resident, buffers = self._resident[0], self._buffers
        checkpointed, offloaded = savings.checkpointed, savings.offloaded
        if routed := self.routed_bytes(tokens / (TILES if savings.tiled else 1)):
            # The rows that arrive and their sorted copy, and one layer's more than even share. Over all it evens out.
            exchanged = max(routed) * (2 * IMBALANCE + 3 * (IMBALANCE - 1))
            buffers = buffers | {phase: buffers[phase] + exchanged for phase in ("forward", "blocks")}
        held = trace.held(checkpointed, offloaded)
        pages = trace.on_host(offloaded) if self._on_cpu else 0
        phases = {
            "gather": (0, 0),
            "forward": (held, 0),
            "loss": (held, trace.loss),
            "blocks": (trace.in_backward(checkpointed, offloaded), 0),
            "scatter": (held - sum(trace.saved[checkpointed:][-1:]), 0),
            "tail": (trace.tail, 0),
            "update": (0, 0),
        }
        steps = [
            {**resident, "activations": activations, "logits": logits, "buffers": buffers.get(phase, 0) + pages}
            for phase, (activations, logits) in phases.items()
        ]
        if one_pass:  # no earlier pass has left gradients, so until they come, the activations have their room
            room = resident["gradients"] * max(0, 1 - 2 / max(len(self.workload.blocks), 1))
            for step in steps[: list(phases).index("tail")]:
                step["activations"] = max(0, step["activations"] - room)
            last = trace.outside + max(trace.saved, default=0) + trace.block
            steps.append(
                {**resident, "activations": last, "logits": 0, "buffers": max(buffers["blocks"], buffers["scatter"])}
            )
        unit = max(map(self._loading, self.workload.units))
        loading = {**dict.fromkeys(steps[0], 0.0), "weights": resident["weights"], "buffers": unit}
        saving = {**steps[-1], "buffers": self._saving + pages}
        if self._stage in (1, 2):
            saving["gradients"] = 0
        sampling = [self.while_sampling(at_once=1)] if self.sampling else []
        return _whole(max([*steps, loading, saving, *sampling], key=lambda parts: sum(parts.values())))

    def while_sampling(self, at_once: int) -> dict[str, float]:
        """With a cache for that many rollouts of full length."""
        assert self.sampling
        return {**self._resident[0], **self.sampling.parts(self.layout, at_once), "buffers": 0}

    def _loading(self, unit: Unit) -> float:
        """A unit is whole until it is sharded. On a GPU, its largest tensor arrives in the stored dtype first."""
        whole = unit.frozen_bytes + unit.trained * self._master if self.layout.mesh.shard > 1 else 0
        return whole if self._on_cpu else whole + 4 * unit.largest

    @property
    def _saving(self) -> float:
        """ZeRO gathers each parameter to save it. On a CPU, what it then keeps for the file is on the device too."""
        if not self._stage:
            return 0
        kept = self.checkpoint_bytes / self.layout.mesh.world_size if self._on_cpu else 0
        return kept + 4 * self._largest_trained * (3 if self._stage == 3 else 2)

    @property
    def _staged(self) -> float:
        """The host copies that one rank makes while it writes a checkpoint."""
        layout, own_part = self.layout, self.checkpoint_bytes / self.layout.mesh.world_size
        if self.device_type == "cpu":
            return 0
        if layout.preset.zero_stage:  # it gathers its whole part first
            return own_part + 4 * self._largest_trained
        if layout.offload != "none":  # the state is in RAM already
            return 0
        largest = self._largest_trained * self._master / layout.mesh.shard
        return max(largest, min(own_part, CHECKPOINT_FILE_BYTES))

    def host(self, ranks: int, device_bytes: int, activations: int = 0) -> Parts:
        """One node's RAM. On a CPU, `device_bytes` is part of it, and has the offloaded `activations` in it."""
        pages = {"activations": activations} if activations and not self._on_cpu else {}
        # Those that are decoded ahead, each beside the processor's copy, and the pinned one on its way to a card.
        if decoded := ranks * self.workload.input_bytes * (2 * AHEAD[self.device_type] + (0 if self._on_cpu else 2)):
            pages["decoding"] = decoded
        offloaded = ranks * self._resident[1]
        training = offloaded + device_bytes if self._on_cpu else offloaded
        ended = (ranks - 1) * _WORKER_RAM[self.device_type]  # only one rank stays to write the result
        phases = [
            {"training": training, "saving": ranks * self._staged, **pages},
            {"loading": ranks * self.workload.converted_bytes + offloaded},
            {
                "training": training / ranks,
                "saving": max(0, self.workload.writing_bytes + self._adapter_bytes - ended),
                **{name: each / ranks for name, each in pages.items()},
            },
        ]
        processes = ranks * _WORKER_RAM[self.device_type] + _LAUNCHER_RAM
        if self.sampling and self.sampling.engine == "vllm":  # asleep, it keeps a base that it loaded itself in RAM
            processes += ranks * (VLLM_RAM + (self.sampling.sixteen_bit_bytes if self.sampling.sends_adapter else 0))
        return _whole({"processes": processes, **max(phases, key=lambda parts: sum(parts.values()))})

    @property
    def checkpoint_bytes(self) -> float:
        return self._trained * self._master + self._moments

    @property
    def _adapter_bytes(self) -> int:
        return 0 if self.workload.result_bytes else 4 * self._trained

    def disk(self, checkpoints: int, host_ram: int | None) -> int:
        result = self.workload.result_bytes + self._adapter_bytes
        beyond_ram = max(0, self.workload.proof_bytes - host_ram // 3) if host_ram else 0
        return round(checkpoints * self.checkpoint_bytes + result + beyond_ram)
