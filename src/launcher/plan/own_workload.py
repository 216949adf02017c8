"""The workload of a user's own Task, from its real model and examples."""

from functools import partial
from typing import Any

import numpy as np
from torch import nn

from launcher.data.micro_batches import MicroBatcher
from launcher.data.order import Order
from launcher.data.schema import DataFacts
from launcher.errors import Refusal
from launcher.models.blocks import find_blocks
from launcher.plan.skeleton import make_fake
from launcher.plan.workload import Facts, Pass, Workload
from launcher.spec.schema import Precision, Spec
from launcher.tasks.own import describe_error, empty_own_model, evaluation_indices, load_task, users_errors
from launcher.tasks.protocol import Task
from launcher.units import listed, size

_BATCH_STATISTICS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def own_facts(spec: Spec) -> Facts:
    task = load_task(spec)
    with users_errors("give its examples"):
        examples, sizes = task.examples("train"), np.asarray(task.sizes("train"), dtype=np.int64)
        evaluated = len(evaluation_indices(task, spec))
    if not len(examples) or len(sizes) != len(examples) or sizes.min() < 1:
        raise Refusal(f"{spec.task.target} must give at least one training example, and a size of 1 or more for each.")
    order = Order(sizes, spec.train, task.mixture())
    data = DataFacts(
        examples=len(examples),
        eval_examples=evaluated,
        tokens=int(sizes.sum()),
        longest=int(max(task.costs("train"))),
        steps=order.total_steps,
    )
    return Facts(partial(_workload, task, data))


def _workload(task: Task, data: DataFacts, spec: Spec, precision: Precision) -> Workload:
    def build_fake(mode: Any) -> nn.Module:
        model, error = empty_own_model(task, spec)
        if error:
            workload.assumptions.append(f"The model was built in RAM to be measured ({describe_error(error)}).")
        # The result is the whole model, whatever is trained, and it is built a second time to be loaded into.
        workload.result_bytes = sum(
            each.numel() * max(4, each.element_size()) for each in (*model.parameters(), *model.buffers())
        )
        workload.writing_bytes = 2 * workload.result_bytes
        workload.converted_bytes = sum(each.numel() * each.element_size() for each in model.parameters())
        workload.assumptions.append(
            f"Each rank builds the whole model ({size(workload.converted_bytes)}) in host RAM, then places it."
        )
        _note_variations(workload, model)
        if spec.method != "full" and (frozen := _frozen_outside_blocks(model)):
            workload.warnings.append(
                f"Under LoRA, the weights of {listed(frozen)} are frozen. If that is a new head, it keeps its random "
                f"values: add lora.also_train={frozen[-1]}."
            )
        with mode:
            make_fake(model)
        return model

    def worst_batch(model: nn.Module, wanted: Pass, longest: int) -> Any:
        chosen = MicroBatcher(np.asarray(task.costs("train")), [1.0], [wanted.tokens], task.pads).worst_case(
            0, spec.train.global_batch_size or data.examples
        )
        with users_errors("collate a batch"):
            examples = task.examples("train")
            return task.collate([examples[index] for index in chosen])

    name = spec.task.class_name

    def tokenwise(model: nn.Module) -> list[nn.Module]:
        with users_errors("name its tokenwise modules"):
            return list(task.tokenwise(model))

    workload = Workload(name, spec.method, precision, build_fake, task.loss, worst_batch, data.longest, data, tokenwise)
    return workload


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
