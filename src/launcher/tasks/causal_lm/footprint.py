"""What loading this kind of model, and writing its result, take beyond the training step."""

from typing import Any

from launcher.kernels.mixers import missing_kernels
from launcher.models import llama4
from launcher.models.blocks import find_blocks
from launcher.models.experts import fused_experts
from launcher.models.loading.load import empty_model
from launcher.models.loading.place import DTYPES
from launcher.models.loading.prequantized import stored_format
from launcher.models.quantize import FORMATS
from launcher.models.towers import is_multimodal, whole_class
from launcher.plan.estimate.memory import EXCERPT_TOKENS, EXCERPTS, PROCESS_BYTES, SHARD_BYTES
from launcher.plan.workload import Workload
from launcher.spec.schema import Spec
from launcher.units import size


def size_result(workload: Workload, spec: Spec, config: Any, model: Any) -> None:
    width, sizes = DTYPES[workload.precision].itemsize, {name: each.numel() for name, each in model.named_parameters()}
    fused = sum(each.numel() for experts in fused_experts(model).values() for each in experts.parameters())
    # The proof has a process of its own, which holds its logits in parts and whole.
    workload.writing_bytes = PROCESS_BYTES + 2 * width * EXCERPTS * EXCERPT_TOKENS * config.get_text_config().vocab_size
    if spec.method == "full":
        workload.result_bytes = empty_model(config, spec.model.trust_remote_code, whole=True).num_parameters() * width
        # A weight comes from the checkpoint in fp32, and its cast joins a shard.
        writing = (4 + width) * max(sizes.values()) + min(workload.result_bytes, SHARD_BYTES)
        workload.writing_bytes = max(workload.writing_bytes, writing)
        workload.proof_bytes = fused * width
    elif spec.method in FORMATS and not stored_format(config):
        workload.proof_bytes = fused * width + int((sum(sizes.values()) - fused) * FORMATS[spec.method].bits / 8)
    else:
        is_cast = stored_format(config) or config.dtype != DTYPES[workload.precision]
        workload.proof_bytes = (sum(sizes.values()) if is_cast else fused) * width


def note_loading(workload: Workload, spec: Spec, config: Any, model: Any) -> None:
    """What the planner and the user need to know of how this kind of model is loaded and run."""
    experts = [each for name, each in model.named_parameters() if each.ndim == 3 and "expert" in name]
    stored = stored_format(config)
    if workload.kept_format:
        smaller = " model.as_stored=false rounds them to NF4, in half the memory." if stored == "FP8" else ""
        workload.assumptions.append(f"The weights are stored in {stored}, and are held so.{smaller}")
    elif stored:
        held = {"qlora": "NF4", "lora_int8": "8 bits"}.get(
            spec.method, f"{workload.precision}, which takes more memory than method=qlora"
        )
        workload.assumptions.append(
            f"The weights are stored in {stored}. Each block is converted as it loads, and held in {held}."
        )
    if experts or stored:
        # A tensor is stacked from its parts and then joined, or passes through fp32.
        largest = max(each.numel() for block in find_blocks(model).values() for each in block.parameters())
        workload.converted_bytes = largest * (10 if stored else 3 * getattr(config.dtype, "itemsize", 2))
        workload.converted_bytes += 8 * largest if workload.kept_format == "FP8" else 0  # and so do its scales
    if experts and spec.method != "full":
        if spec.method != "lora" and (spec.lora.experts == "stock" or not fused_experts(model)):
            why = (
                "lora.experts=stock"
                if fused_experts(model)
                else "they do not follow transformers' interface for experts"
            )
            workload.warnings.append(
                f"The experts' {size(2 * sum(each.numel() for each in experts))} are not quantised: {why}."
            )
        elif spec.lora.experts is False and fused_experts(model) and not any(llama4.mixtures(model)):
            workload.assumptions.append("The experts are frozen. lora.experts=true adapts them too.")
    if spec.model.media:
        if not spec.model.train_towers:
            workload.assumptions.append("The towers are frozen. model.train_towers=true trains them too.")
    elif is_multimodal(config) and whole_class(config):
        workload.assumptions.append("Only the language model is loaded. An export has the towers too, unchanged.")
    if packages := missing_kernels(model):
        workload.gpu_warnings.append(
            f"The model's recurrent or convolutional layers run in plain PyTorch, which is much slower. "
            f"For their kernels: pip install --no-build-isolation {' '.join(packages)}"
        )
