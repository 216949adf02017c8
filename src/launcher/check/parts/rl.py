"""Online RL: the gradient against plain PyTorch, the same rollouts on every layout, and samplers that agree."""

import os
from collections.abc import Iterator
from pathlib import Path

from launcher.check import reference, rl_reference, tiny
from launcher.check.batch import run_together
from launcher.check.bench import EXACT, Bench, steps_of
from launcher.check.parts import VLLM_VARIABLE
from launcher.check.result import Result, Skipped, attempt, require, within


def _gradient(model: Path, run: Path) -> str:
    found = [step[name] for step in steps_of(run) for name in ("loss", "grad_norm")]
    expected = [step[name] for step in rl_reference.replay(model, run) for name in ("loss", "grad_norm")]
    return within(found, expected, EXACT, "losses and gradient norms against plain PyTorch")


def _same_rollouts(run: Path, other: Path) -> str:
    steps_of(run)
    own, others = ([line["ids"] for step in rl_reference.logged_steps(each) for line in step] for each in (run, other))
    same = sum(one == two for one, two in zip(own, others, strict=True))
    return require(same == len(own), f"{same} of {len(own)} rollouts are those of one device")


def _gap(run: Path | None) -> str:
    """The run itself stops where the gap is too large."""
    if run is None:
        raise Skipped("--vllm names no environment")
    gaps = [step["logprob_gap"] for step in steps_of(run)]
    return require(len(gaps) == reference.STEPS, f"{len(gaps)} steps, with logprob_gap at most {max(gaps):.1e}")


def run(bench: Bench) -> Iterator[Result]:
    # Attention heads that vLLM's kernels take, and a tied output head, which is the harder to send it.
    model = tiny.save_model(bench.folder(), head_dim=64, initializer_range=0.05, tie_word_embeddings=True)
    teacher = tiny.save_model(bench.folder(), seed=1, vocab_size=320)
    common = [*bench.tiny_job, *rl_reference.SETTINGS, f"model.name={model}"]
    ranks, half, exact = min(bench.devices, 2), f"precision={bench.half}", ["precision=fp32", "method=full"]

    def plan(*settings: str, ranks: int = ranks) -> Path:
        return bench.plan([*common, *bench.hardware(ranks), *settings])

    alone = plan(*rl_reference.GRPO, *exact, ranks=1)
    layouts = ["strategy=fsdp" if ranks > 1 else "strategy=fsdp offload=all", "strategy=zero3"]
    sharded = {layout: plan(*rl_reference.GRPO, *exact, *layout.split()) for layout in layouts}
    guarded: dict[str, Path | None] = {
        **{f"{method} {half}": plan(*rl_reference.GRPO, method, half) for method in ("method=lora", "method=qlora")},
        f"distillation {half}": plan("objective=distill", f"teacher={teacher}", "distill.on_policy=1", half),
    }
    for method in ("method=lora", "method=full"):
        folder = os.environ.get(VLLM_VARIABLE)
        settings = (*rl_reference.GRPO, method, half, "rl.engine=vllm", f"hardware.vllm={folder}")
        guarded[f"vLLM, {method} {half}"] = plan(*settings) if folder else None
    run_together([alone, *sharded.values(), *filter(None, guarded.values())])
    yield attempt("GRPO on one device", _gradient, model, alone)
    for layout, folder_of_run in sharded.items():
        yield attempt(f"GRPO, {layout}", _same_rollouts, folder_of_run, alone)
    for name, guarded_run in guarded.items():
        yield attempt(name, _gap, guarded_run)
