"""Paged 8-bit AdamW. bitsandbytes pages only tensors of 100,000 elements or more, so this model has some."""

from collections.abc import Iterator

import torch

from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.check.bench import EXACT, Bench, losses, steps_of
from launcher.check.result import Result, Skipped, attempt, require, within
from launcher.spec.schema import Train
from launcher.train.optimizer import TrainedTensor, make_optimizer

_WIDE_MLP = 4096


def _resumes_like_unpaged(bench: Bench) -> str:
    model = tiny.save_model(bench.folder(), intermediate_size=_WIDE_MLP)
    job = [*bench.tiny_job, *bench.hardware(1), f"model.name={model}", "method=full", "precision=fp32"]
    paged = [*job, "train.optimizer=paged_adamw_8bit", f"train.decay_steps={reference.STEPS}"]
    unpaged, run = bench.plan([*job, "train.optimizer=adamw_8bit"]), bench.plan([*paged, "train.steps=3"])
    run_together([unpaged, run])
    run_together([bench.plan(paged, run)])
    return within(losses(steps_of(run)), losses(steps_of(unpaged)), EXACT, "losses against adamw_8bit")


def _state_is_paged(bench: Bench) -> str:
    if not bench.cards:
        raise Skipped("paging needs CUDA")
    weight = torch.zeros(_WIDE_MLP, tiny.SHAPE["hidden_size"], device="cuda")
    weight.grad = torch.ones_like(weight)
    optimizer = make_optimizer(Train(optimizer="paged_adamw_8bit"), [TrainedTensor(weight, 2)])
    optimizer.step()
    paged = sum(getattr(value, "is_paged", False) for value in optimizer.state[weight].values())
    return require(paged == 2, f"{paged} of 2 moments are in managed memory")


def run(bench: Bench) -> Iterator[Result]:
    yield attempt("saved and resumed", _resumes_like_unpaged, bench)
    yield attempt("the state is paged", _state_is_paged, bench)
