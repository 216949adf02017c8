"""The GPU runs out of memory for reasons that call for opposite cures. The figures in torch's error tell which."""

import re
from dataclasses import replace

from launcher.failures.cause import Cause
from launcher.failures.tracebacks import frames
from launcher.units import size

KINDS = ("device-memory", "card-is-shared", "state-too-large", "one-huge-tensor", "fragmentation")
_SIZE = r"(\d{1,12}(?:\.\d+)?) (GiB|MiB|KiB|bytes)"
_OPTIMIZER = re.compile(r"torch/optim/|initialize_optimizer_states")


def _bytes(pattern: str, error: str) -> float:
    """0 where the error lacks that figure."""
    found = re.search(pattern, error)
    amount, unit = filter(None, found.groups()) if found else ("0", "bytes")
    return float(amount) * 1024 ** ["bytes", "KiB", "MiB", "GiB"].index(unit)


def _by_the_figures(cause: Cause, error: str, traceback: str) -> Cause:
    tried = _bytes(rf"Tried to allocate {_SIZE}", error)
    total = _bytes(rf"capaci?ty of {_SIZE}|{_SIZE} total capacity", error)
    free = _bytes(rf"{_SIZE} (?:is )?free", error)
    held = _bytes(rf"{_SIZE} (?:is allocated by PyTorch|already allocated)", error)
    cached = _bytes(rf"{_SIZE} is reserved by PyTorch but unallocated", error)
    held_by_others = total - free - held - cached

    def kind(name: str, meaning: str, fix: str, fix_here: str) -> Cause:
        return replace(cause, id=name, meaning=f"The GPU ran out of memory: {meaning}", fix=fix, fix_here=fix_here)

    if total and held and held_by_others > 0.3 * total:
        return kind(
            "card-is-shared",
            f"other processes hold {size(held_by_others)} of its {size(total)}.",
            "Look in nvidia-smi for another job, or for several ranks on one card.",
            "Look in nvidia-smi for another job. End it, or resume on other cards with hardware.gpu_ids.",
        )
    if _OPTIMIZER.search(traceback):  # no activations are alive in an optimizer's step
        return kind(
            "state-too-large",
            "the weights, gradients and optimizer state alone are too large for it. A smaller batch will not help.",
            "Shard them with FSDP or ZeRO, or train adapters, or use an 8-bit optimizer.",
            "Resume with strategy=fsdp, offload=optimizer or more devices.",
        )
    if total and tried > 0.25 * total:
        is_a_mask = any("mask" in frame.function for frame in frames(traceback)[-1:])
        what = "one activation (an attention mask)" if is_a_mask else "one tensor"
        return kind(
            "one-huge-tensor",
            f"{what} takes {size(tried)} of its {size(total)}. Sharding and more GPUs cannot help.",
            "Avoid building that tensor (is_causal=True for a mask, a chunked loss for logits), or shorten examples.",
            "Resume with a smaller memory.micro_batch_tokens. If one example is too much, shorten the examples.",
        )
    if total and cached > max(tried, 0.1 * total):
        return kind(
            "fragmentation",
            f"{size(cached)} is reserved but in pieces too small for {size(tried)}. That is fragmentation.",
            "Export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use smaller micro-batches.",
            "Resume with a smaller memory.micro_batch_tokens.",
        )
    return cause


CAUSES = (
    Cause(
        "device-memory",
        r"CUDA out of memory|OutOfMemoryError|CUDA (driver )?error: out of memory|CUBLAS_STATUS_ALLOC_FAILED"
        r"|Cuda failure (2 )?'out of memory|Failed to CUDA calloc|Triton Error \[CUDA\]: out of memory"
        r"|Error out of memory at line|CUDA_ERROR_OUT_OF_MEMORY"
        r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CUDACachingAllocator",  # on a MIG slice
        "The GPU ran out of memory.",
        "Use smaller micro-batches, shorter sequences or gradient checkpointing. If one example is too much "
        "already, shard the model over more cards, or train adapters on a 4-bit model.",
        fix_here="Resume with a smaller memory.micro_batch_tokens, memory.activation_checkpointing=true or "
        "strategy=fsdp.",
        refine=_by_the_figures,
    ),
)
