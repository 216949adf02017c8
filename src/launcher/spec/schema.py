"""Every key that a user can set. `docs/keys.md` is generated from the docstrings here."""

import os
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field, create_model

from launcher.mesh import PRESETS
from launcher.objectives import Objective, objectives
from launcher.optimizers import Optimizer, optimizers
from launcher.settings import Count, Expects, Index, NonNegative, Positive, Section, Share, Text
from launcher.spec.conventions import CONVENTIONS, Convention, ConventionName
from launcher.spec.kubernetes import Kubernetes
from launcher.spec.quantities import Interval, Time, Warmup, warmup_steps

RECIPE_FORMAT = 1


def _codec(name: str) -> str:
    try:
        "".encode("utf-8" if name == "auto" else name)
    except LookupError as error:
        raise ValueError(error) from None
    return name


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(error) from None
    return text


def _target(text: str) -> str:
    return text if not text.startswith("^") else _pattern(text)


Auto = Literal["auto"]
Method = Literal["full", "lora", "qlora", "lora_int8"]
Precision = Literal["fp32", "bf16", "fp16", "bf16_pure"]
Offload = Literal["none", "optimizer", "all"]
DeviceType = Literal["cuda", "cpu"]
Medium = Literal["image", "audio"]
Family = Literal["decoder", "encoder", "encoder_decoder"]
if TYPE_CHECKING:
    Strategy = str
    ObjectiveName = str
    OptimizerName = str
else:
    Strategy, ObjectiveName, OptimizerName = (Literal[*names] for names in (PRESETS, objectives(), optimizers()))

RoleName = Annotated[
    str, Field(pattern=r"^.+: *(system|user|assistant|tool)$"), Expects("NAME:ROLE (system, user, assistant or tool)")
]
Word = Annotated[str, Field(pattern=r"^[\w.,:&|*+@/()\[\]-]+$"), Expects("a name without spaces or quotes")]
WallTime = Annotated[
    str, Field(pattern=r"^(\d+-)?\d+(:\d\d?){0,2}$"), Expects("a Slurm time such as 12:00:00 or 2-00:00:00")
]
Url = Annotated[str, Field(pattern=r"^[a-z][a-z0-9+.-]*://.*[^/].*$"), Expects("an fsspec URL")]
Directive = Annotated[str, Field(pattern=r"^-[^\n\r\x00]+$"), Expects("one sbatch option")]
Encoding = Annotated[str, AfterValidator(_codec), Expects("auto, or an encoding such as utf-8, cp1250 or shift_jis")]
Weights = Annotated[Text, AfterValidator(_pattern), Expects("a regular expression, first:N, last:N or spread:N")]
Target = Annotated[Text, AfterValidator(_target), Expects("a name, or a regular expression that starts with ^")]


class Model(Section):
    """The model to start from, and its tokenizer."""

    name: Text | None = None
    """Hub id, local folder or run: a language model that may take images or audio too, an encoder, or T5's kind."""
    family: Auto | Family = "auto"
    """`auto` reads it from the model's config. It chooses for one that can be run in several ways, as BERT can."""
    merge: Auto | bool = "auto"
    """Merge the adapter of the run that `model.name` names, rather than train it on. `auto`: where that is needed."""
    revision: Text | None = None
    """Hub branch, tag or commit. The run's `recipe.yaml` pins the commit."""
    adapter: Text | None = None
    """A LoRA adapter to start from: a run folder, an adapter folder or a hub id. Its own `lora.*` settings apply."""
    chat_template: Text | None = None
    """In place of the tokenizer's template: `chatml`, `alpaca`, `plain`, a Jinja file, Jinja text, or `none`."""
    template_args: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, set as `model.template_args.NAME`."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Changes to the model's config, such as `model.config.rope_parameters.factor=4`. The result keeps them."""
    add_tokens: tuple[Text, ...] = ()
    """Special tokens to add. The embeddings and output head are then trained too."""
    add_words: tuple[Text, ...] = ()
    """Ordinary tokens to add, which stay in decoded answers. They train the embeddings and output head too."""
    vocabulary_multiple: Count = 1
    """Give the embeddings at least the tokenizer's size rounded up to a multiple of this."""
    bos_token: Text | None = None
    """The token that starts a text, in place of the tokenizer's."""
    unk_token: Text | None = None
    """The token for unknown characters, in place of the tokenizer's."""
    eos_token: Text | None = None
    """The token that ends a response, in place of the tokenizer's."""
    train_only: tuple[Weights, ...] = ()
    """With `method=full`, the weights to train: by the start of their names, or as blocks, such as `last:8`."""
    media: tuple[Medium, ...] = ()
    """The towers to load: `image`, `audio` or both. Those that the data needs are added once it has been read."""
    train_towers: bool = False
    """Train or adapt the image and audio towers too, with their projectors."""
    as_stored: bool = True
    """Under `qlora`, hold a checkpoint that is in MXFP4 or FP8 as it is. `false` rounds it again, to NF4."""
    dropout: bool = False
    """Keep the dropout that the model's config asks for. The result then depends on the hardware."""
    router_loss: bool = False
    """Add a mixture of experts' balancing loss. The result then depends on the micro-batch size."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""

    def embedding_rows(self, tokens: int) -> int:
        return -(-tokens // self.vocabulary_multiple) * self.vocabulary_multiple

    @property
    def trained_towers(self) -> tuple[Medium, ...]:
        return self.media if self.train_towers else ()

    @property
    def new_tokens(self) -> tuple[str, ...]:
        return (*self.add_tokens, *self.add_words)


class Lora(Section):
    """The adapters, for every method but `full`."""

    r: Count = 16
    """Rank."""
    alpha: Positive = 32.0
    """The update is scaled by alpha / r."""
    rslora: bool = False
    """Scale the update by alpha / sqrt(r) instead (rsLoRA), so that a high rank learns as fast as a low one."""
    dropout: Share = 0.0
    """Dropout on the adapters' input. Above 0, the result depends on the hardware."""
    targets: tuple[Target, ...] = ("all-linear",)
    """Names of the linear layers to adapt. `all-linear` is all of them but the output head."""
    b_lr_ratio: Positive = 1.0
    """Each adapter's second matrix learns at this many times the learning rate (LoRA+)."""
    dora: bool = False
    """Train a magnitude for each output too (DoRA)."""
    also_train: tuple[Target, ...] = ()
    """Modules to train in full beside the adapters, such as `embed_tokens,lm_head`."""
    untie_head: bool = False
    """Give the output head its own copy of tied embeddings, so that `lora.also_train` can train the two apart."""
    experts: bool | Literal["by_name", "stock"] = False
    """Adapt fused experts too. `by_name`: where the targets name their layers. `stock`: as peft does, unquantised."""


class TaskChoice(Section):
    """A user's own `Task`, in place of the built-in one."""

    target: Text | None = None
    """`file.py:Class` or `module:Class`: a `Task` with its own model, examples and loss."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for that class, set as `task.args.NAME`."""

    @property
    def source(self) -> str:
        return (self.target or "").rpartition(":")[0]

    @property
    def class_name(self) -> str:
        return (self.target or "").rpartition(":")[2]


class Source(Section):
    """Where rows come from, and how their fields are read. `data` and `eval` both have these keys."""

    path: Text | None = None
    """File, folder, glob or hub id. A new path drops the config, split and fields inherited with the old one."""
    config: Text | None = None
    """Subset of a hub data set, or of a downloaded one."""
    revision: Text | None = None
    """Branch, tag or commit of a hub data set."""
    files: tuple[Text, ...] = ()
    """Read only these files or globs of a folder or a hub data set."""
    split: Text | None = None
    """Split of a hub data set or folder, such as `train[:20%]`. By default `train`."""
    prompt_field: Text | None = None
    """Field that holds the prompt. The format is detected unless fields are named."""
    response_field: Text | None = None
    """Field that holds the response. Dots reach into a row, as in `answers.text`."""
    context_field: Text | None = None
    """Field whose text follows the prompt, as Alpaca's `input` does."""
    chosen_field: Text | None = None
    """Field that holds the preferred response."""
    rejected_field: Text | None = None
    """Field that holds the other response."""
    text_field: Text | None = None
    """Field that holds plain text."""
    label_field: Text | None = None
    """Field that holds a text's class, classes or score, or for KTO true or false."""
    anchor_field: Text | None = None
    """For embeddings, the field that holds the query."""
    positive_field: Text | None = None
    """Field that holds the text which the anchor is to find."""
    negative_field: Text | None = None
    """Field that holds a text, or a list of them, which it is not to find."""
    messages_field: Text | None = None
    """Field that holds a list of chat messages."""
    role_field: Text | None = None
    """Field of a message that says who speaks."""
    content_field: Text | None = None
    """Field of a message that holds its text."""
    reasoning_field: Text | None = None
    """Field of a message, or beside a response, that holds its reasoning."""
    image_field: Text | None = None
    """Field that holds a row's images, if it is not named `image` or `images`."""
    audio_field: Text | None = None
    """Field that holds a row's recordings, if it is not named `audio` or `audios`."""
    media_dir: Text | None = None
    """The folder at which relative paths of images and recordings start. By default the data file's."""
    fetch_urls: bool = False
    """Download the images and recordings that rows give as web addresses."""
    roles: tuple[RoleName, ...] = ()
    """Other names for the roles, such as `customer:user,agent:assistant`."""
    only_fields: tuple[Text, ...] = ()
    """Read rows as if they had no fields but these."""
    ignore_fields: tuple[Text, ...] = ()
    """Fields of rows and messages to read as if they were not there, such as `image,reasoning_content`."""
    encoding: Encoding = "auto"
    """How the files' bytes become text, such as `cp1250` or `shift_jis`. `auto` guesses, and says so."""


DATA_SOURCE_KEYS = [f"data.{name}" for name in Source.model_fields]
EVAL_SOURCE_KEYS = [f"eval.{name}" for name in Source.model_fields]


class WeightedSource(Source):
    """One entry of `data.sources`."""

    weight: Positive | None = None
    """This source's share of each epoch, relative to the others'."""


class Data(Source):
    """The training data, and what of it is trained."""

    sources: Annotated[tuple[WeightedSource, ...], Expects("a list of mappings")] = ()
    """Several sources in place of `data.path`. Each takes the keys above, and a `weight`: its share of an epoch."""
    weigh_by: Literal["examples", "tokens"] = "examples"
    """What the sources' weights are shares of."""
    stream: Auto | bool = "auto"
    """Read and tokenise the data as it is needed. `auto`: for large sources, as [Large corpora](corpora.md) says."""
    shuffle_buffer_kib: Count = 4096
    """How much text of each streamed source is shuffled together. It is drawn from all over the source."""
    max_bad_rows: Share = 0.01
    """The share of a stream's rows that may be unreadable. They are skipped and counted, and more stop the run."""
    max_length: Annotated[int, Field(ge=2, le=2**24), Expects("a whole number, 2 or more")] = 1024
    """Most tokens in an example. Longer text is split into windows."""
    too_long: Literal["auto", "drop", "cut", "shorten", "refuse"] = "auto"
    """What becomes of a dialogue that is longer than `data.max_length`. `auto` keeps the responses that fit whole."""
    max_image_tokens: Count | None = None
    """Most tokens for one image. The processor's own settings are lowered to meet it, and the result keeps them."""
    max_image_pixels: Count | None = None
    """Scale larger images down to this many pixels before the processor. Inference must then do the same."""
    min_length: Count = 1
    """Leave out training examples with fewer tokens."""
    deduplicate: bool = False
    """Keep only the first of training rows that have the same tokens."""
    limit: Count | None = None
    """Read only this many rows of each source."""
    train_on: Literal["responses", "history", "last", "all"] = "responses"
    """What carries loss in a dialogue: each response, those in its prompt too, the last one, or every token."""
    train_after_end: bool = False
    """Also train what the template writes behind a response's end token, such as a line break."""
    tokenise_apart: bool = False
    """Tokenise each response as a text of its own. SentencePiece tokenizers then start it with a space."""
    context_on_next_line: bool = False
    """Put a row's `input` right below its prompt, with no blank line between."""
    windows: Literal["overlap", "apart", "joined"] = "overlap"
    """Plain text's windows share one token, or none; or documents are `joined` to fill them, and see each other."""
    special_tokens: Literal["auto", "text", "tokens"] = "auto"
    """What a special token's name in the data becomes. `auto`: text in a template's prompts, else the token."""

    @property
    def entries(self) -> tuple[WeightedSource, ...]:
        if self.path is None:
            return self.sources
        return (WeightedSource(**{name: getattr(self, name) for name in Source.model_fields}),)

    @property
    def source_names(self) -> list[str]:
        """A short one for each entry, as metrics are named."""
        names = []
        for source in self.entries:
            last = re.split(r"[*?\[]", source.path or "")[0].rstrip("/").rpartition("/")[2].partition(".")[0]
            names.append(re.sub(r"[^\w-]+", "_", source.config or last, flags=re.ASCII).strip("_-"))
        return [name if name and names.count(name) == 1 else f"{name}{at}" for at, name in enumerate(names, 1)]


class Eval(Source):
    """What is evaluated, and how."""

    path: Text | None = None
    """Evaluation data of its own. It has the training data's field names, unless any `eval.*_field` is set."""
    config: Text | None = None
    """Subset to evaluate on, of `eval.path` or else of `data.path`."""
    split: Text | None = None
    """Split to evaluate on, of `eval.path` or else of `data.path`."""
    keep_apart: bool = True
    """Train on no row that has an evaluation row's prompt. `false` holds out single rows, and leaves named data in."""
    size: Auto | Index | Share = "auto"
    """Examples, or a share of them, to evaluate on; 0 is none. `auto` holds out 5%, at most 256."""
    every: Interval = "1epoch"
    """How often to evaluate, besides before the first step and after the last."""
    patience: Count | None = None
    """End the run after this many evaluations in a row with no lower loss. The result is then the best checkpoint."""
    score: Text | None = None
    """For `launch eval` to generate answers and mark them: `exact`, `pattern` or `file.py:function`."""
    pattern: Text | None = None
    """A regular expression. An answer is right if its last match equals the expected answer's."""
    max_tokens: Count = 256
    """The longest answer that `launch eval` generates."""

    @property
    def is_named(self) -> bool:
        """Whether it has data of its own, rather than examples held out of the training data."""
        return bool(self.path or self.config or self.files or self.split)

    def source_beside(self, training: Source) -> Source | None:
        """The named data. What is not said of it is as for the `training` data."""
        if not self.is_named:
            return None
        own = self.model_dump(include=set(Source.model_fields), exclude_defaults=True)
        dropped = {"weight", "split", "files"}
        if self.path and self.path != training.path:
            dropped |= {"config", "revision"}
        if any(name.endswith("_field") for name in own):
            dropped |= {name for name in Source.model_fields if name.endswith("_field")}
            dropped |= {"roles", "only_fields", "ignore_fields"}
        return Source(**training.model_dump(exclude=dropped) | own)


class Train(Section):
    """The batch, the length of the run, the schedule and the optimizer."""

    global_batch_size: Count | None = None
    """Examples, or in RL prompts, in one optimizer step over all devices. 8 if neither batch key is set."""
    global_batch_tokens: Count | None = None
    """About this many tokens in one optimizer step over all devices."""
    steps: Count | None = None
    """Optimizer steps."""
    epochs: Positive | None = None
    """Passes over the data. 1 if neither this nor `train.steps` is set."""
    lr: Positive | None = None
    """Peak learning rate. By default 2e-5 for `method=full` and 2e-4 for adapters, and a twentieth of that for GRPO."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the learning rate falls after the warm-up. `wsd` holds it, and falls linearly at the end."""
    decay_share: Share = 0.1
    """Under `wsd`, the share of the steps in which it falls."""
    min_lr: NonNegative = 0.0
    """The learning rate that the schedule falls to."""
    warmup: Warmup = "0"
    """Linear rise to the peak learning rate."""
    warmup_limit: Count | None = None
    """The most steps that the warm-up may take."""
    decay_steps: Count | None = None
    """Step by which the schedule ends. By default the last step."""
    clip: NonNegative = 1.0
    """Largest gradient norm; 0 turns clipping off."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay, on matrices but not on biases or norms."""
    betas: Annotated[tuple[Share, Share], Expects("two numbers from 0 to below 1")] = (0.9, 0.999)
    """AdamW's decay rates."""
    epsilon: Positive = 1e-8
    """What AdamW adds to its denominator."""
    seed: Index = 0
    """Decides the data order, the held-out examples and new weights."""
    shuffle: bool = True
    """Draw a new order each epoch, rather than keep the file's."""
    optimizer: OptimizerName = "adamw"
    """The 8-bit ones are bitsandbytes'. `muon` leaves what is not a block's matrix to AdamW."""
    exact_embedding_state: bool = True
    """Under an 8-bit optimizer, keep the embeddings' moments in 32 bits. Rare tokens make them unstable in 8."""
    convention: ConventionName = "launch"
    """Whose arithmetic counts the steps, the warm-up and the held-out examples. [Import](import.md) has the details."""

    @property
    def counting(self) -> Convention:
        return CONVENTIONS[self.convention]

    def warmup_steps(self, total_steps: int) -> int:
        steps = warmup_steps(self.warmup, self.decay_steps or total_steps, self.counting.rounds_warmup_down)
        return steps and max(min(steps, self.warmup_limit or steps), self.counting.shortest_warmup)

    @property
    def chosen_optimizer(self) -> Optimizer:
        return optimizers()[self.optimizer]()


class Checkpoint(Section):
    """When to save, and what to keep."""

    every: Interval = "30min"
    """How often to save, besides on a stop and after the last step."""
    keep: Count = 2
    """How many of the newest checkpoints stay."""
    keep_best: bool = False
    """Also save and keep the checkpoint with the lowest evaluation loss."""
    copy_to: Url | None = None
    """A store that gets each whole checkpoint and the result, such as `s3://bucket/run`, for `launch resume URL`."""


class Memory(Section):
    """Ways to fit. None changes the result."""

    activation_checkpointing: Auto | bool = "auto"
    """Gradient checkpointing: run each block again in the backward pass. `auto`: only where needed to fit."""
    activation_offload: Auto | bool = "auto"
    """Keep the checkpointed blocks' inputs in host RAM. `auto`: only where needed to fit."""
    tiled_mlp: Auto | bool = "auto"
    """Run each MLP on an eighth of the tokens at a time. `auto`: where that is the cheapest way to fit."""
    chunked_loss: Auto | bool = "auto"
    """Compute the loss a few target tokens at a time. `auto`: wherever it equals the model's own."""
    packing: Auto | bool = "auto"
    """Sequence packing: examples go end to end, with no padding. `auto`: wherever that equals running each alone."""
    micro_batch_tokens: Auto | Count = "auto"
    """Most tokens in one forward pass on one device. A longer example goes alone."""
    must_fit: bool = True
    """`false` launches a plan that is predicted not to fit."""


class Parallel(Section):
    """How one sequence, or one layer's experts, is split over devices."""

    context: Auto | Count = "auto"
    """How many devices share each sequence. `auto`: whatever is cheapest and fits; 1 for short examples."""
    expert: Auto | Count = "auto"
    """How many devices share a layer's experts, so that tokens travel in place of weights. `auto`: the fastest."""


class Speed(Section):
    """Faster kernels. All but FP8 change the result only by rounding."""

    fp8: bool = False
    """Run the blocks' linear layers in FP8 while training. It needs compute capability 8.9, and changes the result."""
    fused: Auto | bool = "auto"
    """Fuse kernels, where that proves right at start-up. `auto`: where it is faster too, and on a CPU only LoRA's."""
    flash_attention: bool = True
    """Use torch's variable-length flash kernel on cards that have it, once it matches the plain path at start-up."""
    tf32: bool = True
    """Let fp32 matrix products use TF32 on cards that have it."""
    compile: bool = False
    """Compile each block with `torch.compile`."""
    liger: bool = False
    """Use Liger's RMSNorm, SwiGLU and rotary kernels. Needs CUDA and the `liger` extra."""


class Slurm(Section):
    """A site's settings for `launch submit`."""

    partition: Word | None = None
    """sbatch's `--partition`."""
    account: Word | None = None
    """sbatch's `--account`."""
    qos: Word | None = None
    """sbatch's `--qos`."""
    constraint: Word | None = None
    """sbatch's `--constraint`."""
    time: WallTime | None = None
    """Time limit of one stretch, after which the job saves and queues again. By default from the predicted time."""
    grace: Time = "5min"
    """How long before the time limit the job stops to save."""
    gpu_type: Word | None = None
    """The site's name for the card, as in `--gres=gpu:TYPE:N`."""
    cpus_per_device: Count | None = None
    """By default 4, or 8 with offloading."""
    memory_gib: Count | None = None
    """RAM to ask for on each node. By default the plan's peak and a margin."""
    setup: tuple[Text, ...] = ()
    """Shell lines to run first, such as `module load cuda`. Text without square brackets is one line."""
    container: Text | None = None
    """A command to put before Python, such as `apptainer exec --nv image.sif`."""
    directives: tuple[Directive, ...] = ()
    """Further `#SBATCH` options, such as `--mail-type=END`."""


class Hardware(Section):
    """What to train on. A recipe cannot set these."""

    nodes: Auto | Count = "auto"
    """Machines. `auto`: those of the Slurm allocation, or one."""
    devices_per_node: Auto | Count = "auto"
    """GPUs, or CPU processes, on each machine. `auto`: every visible GPU, or one CPU process."""
    device_type: Auto | DeviceType = "auto"
    """`auto`: CUDA if the machine has NVIDIA cards."""
    gpu_model: tuple[Text, ...] = ()
    """Card to plan for when it is not at hand, such as `a100_80gb`; one for each GPU if they differ."""
    gpu_ids: tuple[Index, ...] = ()
    """Which cards to use, numbered as `nvidia-smi` does."""
    gpu_used_gib: tuple[NonNegative, ...] = ()
    """Memory that a display or other programs take on each card of `gpu_model`. Cards at hand are measured."""
    speeds: tuple[Positive, ...] = ()
    """Relative speed of each device on a node, which sets its share of a step. By default from the catalogue."""
    host_ram_gib: Positive | None = None
    """RAM of one machine. On the machine itself, the lower of this and what is free counts."""
    network_gbit: Positive | None = None
    """Speed of one machine's network, in Gbit/s, for predicting time. By default 100 for each of its devices."""
    price_per_gpu_hour: NonNegative | None = None
    """In any currency. The plan then predicts the run's cost."""
    cache_dir: Text = "~/.cache/launch"
    """Where token caches and compiled kernels go."""
    runs_dir: Text = "runs"
    """Where new run folders go."""
    vllm: Text | None = None
    """The folder of a Python environment that has vLLM, on every node. Online RL then samples with it on GPUs."""
    network_interface: Text | None = None
    """The interface that nodes talk over, such as `ib0`. By default NCCL's choice, and the route to the head node."""
    env: dict[str, Any] = Field(default_factory=dict)
    """Environment variables for the workers, set as `hardware.env.NAME`, such as `NCCL_IB_HCA`."""
    start_timeout: Time = "5min"
    """How long ranks wait for each other at start-up."""
    hang_timeout: Time = "10min"
    """How long a rank may make no progress before the run is stopped. Loading and saving get six times this."""
    slurm: Slurm = Field(default_factory=Slurm)
    kubernetes: Kubernetes = Field(default_factory=Kubernetes)

    @property
    def node_count(self) -> int:
        return int(os.environ.get("SLURM_JOB_NUM_NODES") or 1) if self.nodes == "auto" else self.nodes

    @property
    def is_cluster(self) -> bool:
        return self.node_count > 1 or self.slurm != Slurm() or self.kubernetes != Kubernetes()


class Spec(Section):
    """A recipe, hardware and overrides in one, validated and frozen. It says what is wanted, and the `Plan` how."""

    output_dir: Text | None = None
    """The run folder. By default a new one under `hardware.runs_dir`."""
    method: Method = "lora"
    """`qlora` holds the frozen weights in NF4, `lora_int8` in 8 bits. With `task.target`, the default is `full`."""
    objective: ObjectiveName = "sft"
    """What the model learns from the rows. [Objectives](objectives.md) explains each."""
    reference: Text | None = None
    """The frozen model for DPO, KTO and the KL penalty. By default the weights that this run starts from."""
    teacher: Text | None = None
    """The model that `objective=distill` learns from: a hub id, a folder or a finished run."""
    strategy: Auto | Strategy = "auto"
    """How devices share the model. `auto`: the fastest that fits."""
    precision: Auto | Precision = "auto"
    """`bf16` and `fp16` keep fp32 masters of what is trained; `bf16_pure` does not, and `auto` never picks it."""
    offload: Auto | Offload = "auto"
    """What is kept in host RAM: the optimizer (ZeRO), or the weights too (ZeRO-3, FSDP, HSDP)."""
    trackers: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = ()
    """Where to send the metrics too. Each needs its own package."""
    model: Model = Field(default_factory=Model)
    lora: Lora = Field(default_factory=Lora)
    task: TaskChoice = Field(default_factory=TaskChoice)
    data: Data = Field(default_factory=Data)
    eval: Eval = Field(default_factory=Eval)
    train: Train = Field(default_factory=Train)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    memory: Memory = Field(default_factory=Memory)
    parallel: Parallel = Field(default_factory=Parallel)
    speed: Speed = Field(default_factory=Speed)
    hardware: Hardware = Field(default_factory=Hardware)

    @property
    def chosen_objective(self) -> Objective:
        return objectives()[self.objective](self)

    @property
    def needs_reference(self) -> bool:
        return self.chosen_objective.needs_reference

    @property
    def has_plain_inputs(self) -> bool:
        """Whether the model gets texts as its tokenizer gives them, with no chat template. `auto` is a decoder."""
        return self.model.family in ("encoder", "encoder_decoder") or self.chosen_objective.head == "embedding"

    @property
    def frozen_model(self) -> str | None:
        """The one that is named, if any."""
        return self.teacher or self.reference

    def get(self, key: str) -> Any:
        value: Any = self
        for part in key.split("."):
            value = getattr(value, part)
        return value

    def replace(self, changes: dict[str, Any]) -> "Spec":
        """A validated copy with some dotted keys changed."""
        tree = self.model_dump()
        for key, value in changes.items():
            set_dotted(tree, key, value)
        return Spec.model_validate(tree)


OBJECTIVE_SECTIONS = {name: keys for each in objectives().values() for name, keys in each.sections.items()}
if not TYPE_CHECKING:
    _fields = {name: (keys, Field(default_factory=keys)) for name, keys in OBJECTIVE_SECTIONS.items()}
    Spec = create_model("Spec", __base__=Spec, __module__=__name__, **_fields)


def set_dotted(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree[leaf] = value
