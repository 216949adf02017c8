"""The plan: everything that must agree across files, processes and nodes. It is `plan.json`."""

from pydantic import BaseModel, ConfigDict, computed_field

from launcher.data.schema import DataFacts
from launcher.mesh import PRESETS, Mesh
from launcher.spec.schema import DeviceType, Offload, Precision, Spec, Strategy

PLAN_FORMAT = 1


class Frozen(BaseModel):
    """A part of the plan, which is changed only by making a copy."""

    model_config = ConfigDict(frozen=True)


class RankPlan(Frozen):
    """One worker's device, its share of each step and its predicted memory."""

    rank: int
    node: int
    local_rank: int
    device: str
    gpu_index: str | None
    gpu_uuid: str | None
    share: float
    """Of each step's tokens."""
    micro_batch_tokens: int
    """On this device. A context group's micro-batch has that many for each of its ranks."""
    parts: dict[str, int]
    """What makes up the peak."""
    peak_bytes: int
    """Tensors only."""
    headroom_bytes: int
    """Kept free for the CUDA context, NCCL and fragmentation."""
    capacity_bytes: int


class ModelFacts(Frozen):
    """The model's sizes, as the planner measured them."""

    name: str
    parameters: int
    trainable: int
    blocks: int
    """Those that a gradient passes through, which can be checkpointed."""
    block_classes: tuple[str, ...]
    largest_block: int
    """In stored elements."""
    smallest_micro_batch: int
    """The largest example's tokens."""
    can_tile: bool = False
    teacher_bytes: int | None = None
    """Among the parameters, whole and as they are held."""


class SamplingPlan(Frozen):
    """What each rank's engine gets."""

    engine: str
    at_once: int
    """The rollouts of full length that its cache holds."""
    cache_tokens: int
    page_tokens: int
    pass_tokens: int
    """The most in one forward pass."""
    longest: int = 0
    """Tokens of a rollout, with its prompt."""
    cache_bytes: int = 0
    engine_bytes: int = 0
    """All that it takes on the device while it samples."""
    sends_adapter: bool = False
    shares_prompts: bool = False
    """Whether training computes a prompt once for the rollouts of it that are in one micro-batch."""
    seconds: float | None = None
    """In a step."""


class Plan(Frozen):
    """The recipe, with every choice made that it left open. Launch files and workers both follow it."""

    format: int = PLAN_FORMAT
    run_id: str
    working_dir: str
    world_size: int
    ranks_per_node: tuple[int, ...]
    hosts: tuple[str, ...] = ()
    device_type: DeviceType
    strategy: Strategy
    shard_size: int
    """How many ranks share one copy of the weights."""
    context_size: int = 1
    """How many ranks share one sequence."""
    expert_size: int = 1
    """How many ranks share a layer's experts."""
    precision: Precision
    kept_format: str | None = None
    """The checkpoint's own quantised format, where QLoRA holds its weights in that."""
    offload: Offload
    packing: bool
    chunked_loss: bool
    flash_attention: bool
    checkpointed_blocks: int
    offloaded_blocks: int = 0
    """Of the checkpointed ones, how many keep their input in host RAM."""
    tiled_mlp: bool = False
    fused: tuple[str, ...] = ()
    """The fusions that the workers are to prove and use."""
    one_pass: bool = False
    """Whether the peak counts on each step having one micro-batch, and so no gradients beside its activations."""
    sampling: SamplingPlan | None = None
    threads: int
    ranks: tuple[RankPlan, ...]
    host_parts: dict[str, int]
    host_peak_bytes: int
    host_capacity_bytes: int | None
    disk_bytes: int
    least_bytes: int | None = None
    """The least memory on each device that the job could run in."""
    tokens_per_second: float | None = None
    """Of all devices together."""
    step_seconds: float | None = None
    total_seconds: float | None = None
    """None where the number of steps is unknown."""
    time_factor: float = 1.0
    """The real times are likely within this factor of those, either way."""
    time_limit: str | None = None
    """For the scheduler, once the job is submitted."""
    model: ModelFacts
    data: DataFacts | None
    reasons: dict[str, str]
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    variations: tuple[str, ...]
    """What makes the result depend on the hardware by more than rounding."""
    environment: dict[str, str]
    changes_allowed_at: int = 0
    """The user chose to go on from checkpoints up to this step although the data or the precision changed."""
    resumed_with: tuple[str, ...] = ()
    """For a job whose checkpoints this machine cannot see: the keys that resumes have changed. The job checks them."""
    allows_changes: bool = False
    """Whether the last of those had `--allow-changes`."""
    checkpoint_bytes: int = 0
    spec: Spec

    def cost_of(self, seconds: float) -> float | None:
        price = self.spec.hardware.price_per_gpu_hour
        return None if price is None else price * self.world_size * seconds / 3600

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cost(self) -> float | None:
        return self.total_seconds and self.cost_of(self.total_seconds)

    @property
    def nodes(self) -> int:
        return len(self.ranks_per_node)

    @property
    def mesh(self) -> Mesh:
        copies = self.world_size // self.shard_size
        return Mesh(PRESETS[self.strategy], copies, self.shard_size, self.context_size, self.expert_size)

    @property
    def zero_stage(self) -> int:
        return self.mesh.preset.zero_stage
