"""The plan in words: why each choice was made, what to watch for, and what varies with the hardware."""

import os
from collections.abc import Iterator

from launcher.hardware.cards import relative_speeds
from launcher.hardware.inventory import Inventory
from launcher.kernels.attention_choice import lacks_faster_version
from launcher.plan.environment import worker_threads
from launcher.plan.estimate.memory import IMBALANCE
from launcher.plan.estimate.rates import network_rate
from launcher.plan.fit import Fit
from launcher.spec.schema import Spec

_ASKED = "as asked"


def _of_sampling(spec: Spec, fit: Fit) -> dict[str, str]:
    teacher, sampling = "its blocks are placed as the student's are, and it runs with no gradient", fit.memory.sampling
    reasons = {"teacher": teacher} if spec.teacher else {}
    if sampling:
        reasons |= {"engine": sampling.engine_reason, "cache": "as many as fit, up to all of a step's"}
    if sampling and sampling.asked.group_size > 1:
        reasons["shared_prompts"] = sampling.sharing_fault or "each is computed once for its group"
    return reasons


def explain(spec: Spec, fit: Fit) -> dict[str, str]:
    layout, memory, savings = fit.layout, spec.memory, fit.savings
    strategy = layout.preset.chosen_because
    if layout.preset.zero_stage and layout.offload == "none":
        strategy = "it must be sharded, and this torch's FSDP cannot shard quantised weights"
    if layout.offload == "all":
        strategy = "it can stream weights from host RAM"
    offload = "everything stays on the devices" if layout.offload == "none" else "it does not fit on the devices alone"
    checkpointing = (
        "the fewest that make it fit" if savings.checkpointed else "it fits without, which is about a fifth faster"
    )
    tokens = "as many as fit, up to what a step has or a device gains from"
    if memory.activation_offload is True:
        checkpointing = "offloading needs it"
    # These are shown only where they are in use.
    optional = {
        "context": (
            layout.mesh.context > 1,
            spec.parallel.context,
            "the cheapest way to fit and keep every device busy",
        ),
        "expert": (layout.mesh.expert > 1, spec.parallel.expert, "the tokens are less to send than the experts"),
        "fused": (fit.traced.fused, spec.speed.fused, "each is checked against the plain path at start-up"),
        "tiled_mlp": (savings.tiled, memory.tiled_mlp, "part of the cheapest way to fit"),
        "activation_offload": (savings.offloaded, memory.activation_offload, "the fewest that make it fit"),
    }
    return {
        **_of_sampling(spec, fit),
        **{name: why if asked == "auto" else _ASKED for name, (used, asked, why) in optional.items() if used},
        "strategy": strategy if spec.strategy == "auto" else _ASKED,
        "offload": offload if spec.offload == "auto" else _ASKED,
        "activation_checkpointing": checkpointing if memory.activation_checkpointing == "auto" else _ASKED,
        "micro_batch_tokens": tokens if memory.micro_batch_tokens == "auto" else _ASKED,
    }


def assumed(spec: Spec, inventory: Inventory, fit: Fit) -> Iterator[str]:
    if len(inventory.nodes) > 1 and not spec.hardware.network_gbit:
        gbit = network_rate(spec, inventory) * 8 / 1e9
        yield f"Each node's network carries {gbit:,.0f} Gbit/s. Set hardware.network_gbit, as the layout follows it."
    if fit.traced.flash and lacks_faster_version(inventory.cards[0].capability[0]):
        yield "Attention runs on FlashAttention 2. This card has a faster kernel: pip install --pre flash-attn-4"
    if fit.layout.mesh.expert > 1:
        yield f"The busiest device's experts get {IMBALANCE:g} times the average of the tokens."


def warnings_for(spec: Spec, inventory: Inventory, fit: Fit) -> Iterator[str]:
    node, threads = inventory.nodes[0], worker_threads(spec, inventory)
    if not inventory.cards and node.cores and threads < node.cores // node.ranks:
        yield f"OMP_NUM_THREADS={threads} leaves {node.cores - threads * node.ranks} of the {node.cores} cores idle."
    batch, world, mesh = spec.train.global_batch_size, inventory.world_size, fit.layout.mesh
    if batch and batch < mesh.data_groups:
        yield (
            f"{world - batch * mesh.context} of {world} ranks are idle in each step. "
            f"Raise train.global_batch_size to {mesh.data_groups} or more."
        )
    objective = spec.chosen_objective
    usual = objective.default_learning_rate(spec.method)
    if objective.sampling and spec.method != "full" and (spec.train.lr or usual) < usual / 4:
        yield f"train.lr={spec.train.lr:g} suits full tuning, and adapters will hardly move. They take {usual:g}."
    if inventory.device_type == "cpu" and (fit.layout.offload != "none" or fit.savings.offloaded):
        yield "On the CPU, offloading runs but frees no memory."
    for node in inventory.nodes:
        if node.host and node.cores and node.cores < len(node.cards):
            yield f"{node.host} has fewer cores than GPUs, which will wait for them. Give sbatch --cpus-per-gpu=4."
            break
    if any(card.unified for card in inventory.cards):
        yield "The GPU shares the host's RAM, so it has what the processes leave of that, and offloading frees nothing."
    names = {card.name for card in inventory.cards}
    if len(names) > 1 and not spec.hardware.speeds and not all(card.tflops for card in inventory.cards):
        shares = "shares by their cores and clocks" if relative_speeds(inventory.cards) else "equal shares"
        yield f"The cards differ and not all are in the catalogue, so they get {shares}. Set hardware.speeds."
    yield from spec.train.chosen_optimizer.warnings(inventory.device_type, fit.layout.mesh)
    for name in ("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE"):
        if world > 1 and str(spec.hardware.env.get(name, os.environ.get(name))) == "1":
            yield f"{name}=1 is set, which makes the GPUs talk over a slower path."


def variations(spec: Spec, fit: Fit) -> Iterator[str]:
    layout, sampling = fit.layout, fit.memory.sampling
    if sampling and sampling.engine != "builtin":
        yield "vLLM, whose rollouts depend on its kernels and on what shares a batch"
    elif sampling and layout.precision != "fp32":
        yield "the rollouts, as rounding may tip a draw"
    if layout.precision != "fp32":
        yield f"{layout.precision} arithmetic"
    if spec.speed.fp8:
        yield "FP8's rounding"
    if spec.method != "full" and spec.lora.dropout:
        yield "lora.dropout"
    if spec.method == "lora_int8":
        yield "int8's outlier columns, which are found for each micro-batch"
    if variation := spec.train.chosen_optimizer.variation:
        yield variation
