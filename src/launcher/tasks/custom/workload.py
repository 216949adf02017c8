"""The workload of a user's own Task, from its real model and examples."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from launcher.data.micro_batches import MicroBatcher
from launcher.data.schema import DataFacts
from launcher.data.step_sources.base import Selection
from launcher.errors import Refusal
from launcher.models.blocks import find_blocks
from launcher.plan.workload import Facts, Pass, Workload
from launcher.spec.schema import Precision, Spec
from launcher.tasks.custom.loading import empty_own_model, load_task
from launcher.tasks.protocol import Task
from launcher.tasks.splits import evaluation_examples, make_step_source
from launcher.units import listed, size
from launcher.user_code import describe_error, users_errors

_BATCH_STATISTICS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def own_facts(spec: Spec) -> Facts:
    task = load_task(spec)
    with users_errors("give its examples"):
        examples, sizes = task.examples("train"), np.asarray(task.sizes("train"), dtype=np.int64)
        if not len(examples) or len(sizes) != len(examples) or sizes.min() < 1:
            raise Refusal(
                f"{spec.task.target} must give at least one training example, and a size of 1 or more for each."
            )
        steps, evaluated = make_step_source(task, spec), evaluation_examples(task, spec)
        largest, total_steps = steps.largest(), steps.total_steps
    data = DataFacts(
        examples=len(examples),
        eval_examples=len(evaluated),
        tokens=int(sizes.sum()),
        longest=int(largest.costs.max()),
        steps=total_steps,
    )
    return Facts(partial(CustomWorkload, task, largest, data))


class CustomWorkload(Workload):
    """The task's own model, run on the largest of its own examples."""

    def __init__(self, task: Task, largest: Selection, data: DataFacts, spec: Spec, precision: Precision) -> None:
        super().__init__(spec.task.class_name, spec, precision, data)
        self.task, self.largest, self.longest = task, largest, data.longest

    def build(self) -> nn.Module:
        model, error = empty_own_model(self.task, self.spec)
        if error:
            self.assumptions.append(f"The model was built in RAM to be measured ({describe_error(error)}).")
        # The result is the whole model, whatever is trained, and it is built a second time to be loaded into.
        tensors = (*model.parameters(), *model.buffers())
        self.result_bytes = sum(each.numel() * max(4, each.element_size()) for each in tensors)
        self.writing_bytes = 2 * self.result_bytes
        self.converted_bytes = sum(each.numel() * each.element_size() for each in model.parameters())
        self.assumptions.append(
            f"Each rank builds the whole model ({size(self.converted_bytes)}) in host RAM, then places it."
        )
        _note_variations(self, model)
        if self.spec.method != "full" and (frozen := _frozen_outside_blocks(model)):
            self.warnings.append(
                f"Under LoRA, the weights of {listed(frozen)} are frozen. If that is a new head, it keeps its random "
                f"values: add lora.also_train={frozen[-1]}."
            )
        return model

    def loss(self, model: Any, batch: Any) -> Tensor | dict[str, Tensor]:
        return self.task.loss(model, batch)

    def worst_batch(self, wanted: Pass) -> Any:
        batcher = MicroBatcher(self.largest.costs, [1.0], [wanted.tokens], self.task.pads)
        chosen = batcher.worst_case(0, self.spec.train.global_batch_size or len(self.largest))
        with users_errors("collate a batch"):
            return self.task.collate(list(self.largest.take(chosen)))

    def tokenwise(self) -> list[nn.Module]:
        model = self.model
        with users_errors("name its tokenwise modules"):
            return list(self.task.tokenwise(model))

    @cached_property
    def tiling_fault(self) -> str | None:
        return None if self.tokenwise() else "Task.tokenwise names none"

    def activation_advice(self) -> Iterator[str]:
        if self.tiling_fault:
            yield "Name the MLPs in Task.tokenwise, and memory.tiled_mlp can shrink theirs."


def _frozen_outside_blocks(model: nn.Module) -> list[str]:
    """Linear layers after the last block, where heads are."""
    blocks, found = tuple(f"{name}." for name in find_blocks(model)), list[str]()
    for name, module in model.named_modules():
        if f"{name}.".startswith(blocks):
            found.clear()
        elif isinstance(module, nn.Linear) and not module.weight.requires_grad and "lora_" not in name:
            found.append(name.removesuffix(".base_layer"))
    return found


def _note_variations(workload: Workload, model: nn.Module) -> None:
    modules = list(model.modules())
    if any(isinstance(module, _BATCH_STATISTICS) for module in modules):
        workload.variations.append("BatchNorm, whose statistics are those of each micro-batch")
    rates = [getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0) for module in modules]
    if any(isinstance(rate, float) and rate > 0 for rate in rates):
        workload.variations.append("the model's dropout")
    workload.assumptions.append(
        "Each example's loss does not depend on the others in its batch, as in-batch negatives would."
    )
