"""Every causal and image-text architecture in transformers, shrunken: our loss and gradients against the stock model's.

Ours goes through the planner's probe, the block-wise loader and whichever path the plan picks. The stock model takes
each example alone, with eager attention. `NAME+media` is one of `media_models`, on rows with images or audio.
"""

import argparse
import importlib
import json
import multiprocessing
import resource
import signal
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from benchmarks import architectures_media, media_models
from launcher.check import tiny
from launcher.data.batch import collate
from launcher.data.examples import Tokens
from launcher.errors import Refusal, first_line
from launcher.models import llama4
from launcher.models.blocks import find_blocks
from launcher.models.config import for_training, read_config
from launcher.models.experts import fused_experts
from launcher.models.loading.load import build
from launcher.models.loading.place import Placement
from launcher.models.shrink import shrink
from launcher.noise import quiet_libraries
from launcher.plan.workload import Pass
from launcher.spec.schema import Model, Spec
from launcher.tasks.causal_lm.build import build_language_model, mapped_loader
from launcher.tasks.causal_lm.workload import language_facts

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCABULARY, LENGTHS, TOLERANCE = 259, (21, 5, 18, 2), 1e-3
SECONDS, MEMORY = 600, 12 * 2**30  # they end a hang; some recurrent layers take minutes in plain PyTorch


def _rotary(share: float, sections: list[int]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": share, "mrope_section": sections}
    return {"hidden_size": 64, "rope_parameters": rope}


_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
# Where the default config is incomplete, or lacks layers that real checkpoints have.
AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], **_MAMBA},
    "deepseek_v2": {"num_experts_per_tok": 2, "num_key_value_heads": 4},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    **{kind: _rotary(0.5, [1, 1, 2]) for kind in ("glm4v", "glm4v_moe", "glm46v", "glmga")},
    "gemma4_text": {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "head_dim": 8, "global_head_dim": 16},
    # With its default heads, stock eager attention and stock SDPA give gradients that are 16% apart.
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5, "head_dim": 8},
    "bamba": {"attn_layer_indices": [1], **_MAMBA},
}
MEDIA = "+media"
Run = Callable[[dict[str, Any]], tuple[float, dict[str, torch.Tensor], str]]
"""From keys to the loss, the gradients and the path that was taken."""
NOT_RUN, REFUSED, WRONG, CRASHED = "Stock transformers did not run it", "Refused", "Wrong", "Crashed"


def stock_class(kind: str) -> Any:
    return AutoModelForCausalLM if kind in CAUSAL else AutoModelForImageTextToText


def examples() -> list[Tokens]:
    chance = np.random.RandomState(0)
    return [Tokens(chance.randint(3, 200, length).astype(np.int32), np.arange(length) > 0) for length in LENGTHS]


def save_small(kind: str, config: Any, folder: Path) -> None:
    """With its towers, as a hub has it, and with weights far enough from their start for mistakes to show."""
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if kind in IMAGE_TEXT else AutoModelForCausalLM
    model = auto.from_config(for_training(config, Model()), dtype=torch.float32)
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.5 * max(parameter.shape[-1:], default=1) ** -0.5)
    model.save_pretrained(folder)


def stock_pass(kind: str, folder: Path) -> tuple[float, dict[str, torch.Tensor]]:
    model = stock_class(kind).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    loss = torch.zeros(())
    for example in examples():
        ids = torch.tensor(example.ids).long()
        logits = model(input_ids=ids[None], use_cache=False).logits
        loss = loss + functional.cross_entropy(logits[0, :-1].float(), ids[1:], reduction="sum")
    loss.backward()
    if not loss.isfinite():
        raise ArithmeticError("its loss is not finite")
    return loss.item(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def own_pass(folder: Path, changes: dict[str, Any]) -> tuple[float, dict[str, torch.Tensor], str]:
    spec = Spec().replace({"model.name": str(folder), "data.max_length": max(LENGTHS)} | changes)
    workload = language_facts(spec, None).workload(spec, "fp32")
    workload.trace(Pass(workload.longest, on_masters=False))
    model = build_language_model(
        spec, mapped_loader(spec, torch.float32), 0, workload.packing, workload.chunked_loss, True
    )
    placement = Placement(torch.device("cpu"), torch.float32, torch.float32)
    placement.apply(model, list(find_blocks(model).values()), lambda *_: None)
    loss = model.train().sums(spec.chosen_objective, collate(examples(), workload.packing))["loss"]
    loss.backward()
    path = "Packed" if workload.packing else "Padded"
    gradients = {name: each.grad for name, each in model.policy.named_parameters() if each.grad is not None}
    return loss.item(), gradients, path + (", chunked loss" if workload.chunked_loss else ", full logits")


def small_config(kind: str, options: dict[str, Any]) -> Any:
    default = AutoConfig.for_model(kind)
    if options and "text_config" in default.sub_configs:
        options = {"text_config": {"model_type": default.text_config.model_type, **options}}
    if getattr(default, "is_decoder", None) is False:  # as BERT and its kind are saved for this use
        options = options | {"is_decoder": True}
    return shrink(AutoConfig.for_model(kind, **options), False, VOCABULARY, window=8)


def choices(kind: str) -> list[dict[str, Any]]:
    """The default config is the first. Some defaults are incomplete, and run with a small Llama's shape."""
    small = tiny.SHAPE | {"intermediate_size": 64}
    return [small | AS_PUBLISHED[kind]] if kind in AS_PUBLISHED else [{}, small, small | {"head_dim": 8}]


def judge(kind: str, folder: Path) -> tuple[str, str]:
    """The outcome, or the path that was taken where it is right; and why."""
    reasons = []
    for index, options in enumerate(choices(kind)):
        try:
            save_small(kind, small_config(kind, options), saved := folder / str(index))
            wanted, wanted_gradients = stock_pass(kind, saved)
            break
        except Exception as error:
            reasons.append(f"{type(error).__name__}: {first_line(error)}")
    else:
        return NOT_RUN, reasons[0]
    return compared(partial(own_pass, saved), saved, wanted, wanted_gradients)


def judge_with_media(name: str, folder: Path) -> tuple[str, str]:
    try:
        wanted, wanted_gradients = architectures_media.stock_pass(architectures_media.save(name, folder), folder)
    except Exception as error:
        return NOT_RUN, f"{type(error).__name__}: {first_line(error)}"
    return compared(partial(architectures_media.own_pass, folder), folder / "model", wanted, wanted_gradients)


def compared(run: Run, saved: Path, wanted: float, wanted_gradients: dict[str, torch.Tensor]) -> tuple[str, str]:
    try:
        loss, gradients, path = run({"method": "full"})
    except Refusal as refusal:
        return REFUSED, refusal.problem.replace(str(saved), "the folder")
    except Exception as error:
        return CRASHED, f"{type(error).__name__}: {first_line(error)}"
    if not abs(loss - wanted) <= 1e-4 * wanted:
        return WRONG, f"the loss is {loss}, not {wanted} ({path})"
    floor = 1e-3 * max(each.norm() for each in wanted_gradients.values())
    for name in {*gradients, *wanted_gradients}:
        own, other = (each.get(name, torch.zeros(())) for each in (gradients, wanted_gradients))
        if not (own - other).norm() <= TOLERANCE * max(other.norm(), floor):
            return WRONG, f"the gradient of {name} is off by {(own - other).norm() / other.norm():.1%} ({path})"
    return adapted(run, saved, wanted) or (path, "")


def adapted(run: Run, folder: Path, wanted: float) -> tuple[str, str] | None:
    """With the default LoRA, and on the experts where there are any, a pass starts at the stock model's loss."""
    with torch.device("meta"):
        model = build(read_config(folder, False), torch.float32, False)
    has_experts = bool(fused_experts(model)) and not any(llama4.mixtures(model))  # whose experts take no adapter
    try:
        loss, gradients, path = run({"method": "lora", "lora.experts": has_experts})
    except Refusal as refusal:
        return REFUSED, f"under LoRA, {refusal.problem}"
    except Exception as error:
        return CRASHED, f"under LoRA, {type(error).__name__}: {first_line(error)}"
    if not abs(loss - wanted) <= 1e-4 * wanted or not any(each.any() for each in gradients.values()):
        return WRONG, f"under LoRA, the loss is {loss} for {wanted}, with {len(gradients)} gradients ({path})"
    return None


def _work(kind: str, folder: Path) -> None:
    signal.alarm(SECONDS)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    name = kind.removesuffix(MEDIA)
    (folder / "outcome.json").write_text(json.dumps((judge if name == kind else judge_with_media)(name, folder)))


def in_own_process(kind: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=_work, args=(kind, Path(folder)))
        process.start()
        process.join()
        outcome = Path(folder, "outcome.json")
        return tuple(json.loads(outcome.read_text())) if outcome.exists() else (CRASHED, f"exit {process.exitcode}")


def matrix(outcomes: dict[str, tuple[str, str]]) -> str:
    with_media = {kind.removesuffix(MEDIA): each for kind, each in outcomes.items() if kind.endswith(MEDIA)}
    on_text = {kind: each for kind, each in outcomes.items() if not kind.endswith(MEDIA)}
    return (
        "# Architectures\n\n"
        f"Generated by `python -m benchmarks.architectures --write`, with transformers {transformers.__version__}. "
        "[The README](README.md#architectures) gives the method.\n\n"
        f"## Text\n\n{section(on_text, 'on text alone')}\n"
        f"## Images and audio\n\n{section(with_media, 'with their processors')}"
    )


def section(outcomes: dict[str, tuple[str, str]], how: str) -> str:
    counts = Counter(outcome for outcome, _ in outcomes.values())
    ran = len(outcomes) - counts[NOT_RUN]
    right = ran - counts[REFUSED] - counts[WRONG] - counts[CRASHED]
    lines = [
        f"Of {len(outcomes)} architectures, stock transformers ran {ran} {how}. {right} of those "
        f"({right / max(ran, 1):.1%}) are right, {counts[REFUSED]} are refused, {counts[CRASHED]} crash and "
        f"{counts[WRONG]} are wrong.\n",
        "| outcome | count | `model_type` |",
        "| --- | --- | --- |",
    ]
    groups: dict[str, list[str]] = {}
    for kind, (outcome, why) in outcomes.items():
        heading = f"{outcome}: {why.replace(kind, 'it')}" if outcome in (REFUSED, WRONG, CRASHED) else outcome
        groups.setdefault(heading, []).append(kind)
    lines += [f"| {heading} | {len(kinds)} | {', '.join(kinds)} |" for heading, kinds in sorted(groups.items())]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    every_kind = [*sorted({*CAUSAL, *IMAGE_TEXT}), *(name + MEDIA for name in sorted(media_models.MODELS))]
    parser.add_argument("kinds", nargs="*", default=every_kind, help="values of model_type")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--write", action="store_true", help="rewrite benchmarks/architectures.md")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    quiet_libraries()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    for name in ("peft", "deepspeed"):  # once, rather than in each fork
        importlib.import_module(name)

    outcomes = {}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for kind, outcome in zip(options.kinds, pool.map(in_own_process, options.kinds), strict=True):
            print(kind, *outcome, sep=" | ", file=sys.stderr, flush=True)
            outcomes[kind] = outcome
    print(table := matrix(outcomes))
    if options.write:
        (Path(__file__).parents[1] / "benchmarks/architectures.md").write_text(table, encoding="utf-8")
    return int(any(outcome in (WRONG, CRASHED) for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    raise SystemExit(main())
