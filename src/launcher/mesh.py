"""How devices share a model. `strategy=` names a preset, and code asks about its properties, never its name."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Preset:
    """A strategy by its properties: which engine runs it, what it shards, and over which devices."""

    name: str
    engine: Literal["torch", "deepspeed"]
    shards: Literal["nothing", "optimizer", "gradients", "weights"]
    """Each also shards those before it."""
    over: Literal["one device", "all devices", "groups"] = "all devices"
    chosen_because: str = "ZeRO can keep just the optimizer in host RAM"

    @property
    def shards_weights(self) -> bool:
        return self.shards == "weights"

    @property
    def zero_stage(self) -> int:
        """0 without DeepSpeed."""
        return ("nothing", "optimizer", "gradients", "weights").index(self.shards) if self.engine == "deepspeed" else 0

    @property
    def uses_fsdp(self) -> bool:
        return self.engine == "torch" and self.shards_weights


SINGLE = Preset("single", "torch", "nothing", "one device", "there is one device")
DDP = Preset(
    "ddp", "torch", "nothing", chosen_because="a whole copy fits on each device, and that needs the least traffic"
)
FSDP = Preset("fsdp", "torch", "weights", chosen_because="sharding over all devices is the fastest way that fits")
HSDP = Preset("hsdp", "torch", "weights", "groups", "sharding inside each node is the fastest way that fits")
ZERO1 = Preset("zero1", "deepspeed", "optimizer")
ZERO2 = Preset("zero2", "deepspeed", "gradients")
ZERO3 = Preset("zero3", "deepspeed", "weights")
PRESETS = {preset.name: preset for preset in (SINGLE, DDP, FSDP, HSDP, ZERO1, ZERO2, ZERO3)}


@dataclass(frozen=True)
class Mesh:
    """The ranks as copies by shards. Across that, groups of neighbouring ranks share their sequences."""

    preset: Preset
    replicate: int
    """Copies of the weights."""
    shard: int
    """Ranks that share one copy."""
    context: int = 1
    """Ranks that share one sequence. They shard or replicate the weights as any others do."""
    expert: int = 1
    """Neighbouring ranks that each compute some of a layer's experts. It divides `shard`."""

    @property
    def world_size(self) -> int:
        return self.replicate * self.shard

    @property
    def data_groups(self) -> int:
        """How many micro-batches run at a time."""
        return self.world_size // self.context

    @property
    def optimizer_shards(self) -> int:
        return self.world_size if self.preset.engine == "deepspeed" else self.shard

    @property
    def is_hybrid(self) -> bool:
        return self.replicate > 1 and self.shard > 1

    def calls_towers_in_lockstep(self, trains_them: bool) -> bool:
        """Whether a tower's call is a collective. DDP alone can do without a gradient that another rank has."""
        return self.world_size > 1 and (self.preset.shards_weights or (trains_them and self.preset.zero_stage > 0))
