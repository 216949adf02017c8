"""What DeepSpeed keeps on parameters and inside its optimizers. Each can go once it has a public accessor."""

from typing import Any

from torch import Tensor


def is_partitioned(parameter: Any) -> bool:
    """Whether ZeRO-3 holds it. It does not import DeepSpeed, which takes seconds."""
    return hasattr(parameter, "ds_id")


def partition_of(parameter: Any) -> Tensor:
    """This rank's part of the working weights under ZeRO-3. The public setters write only the fp32 masters."""
    part: Tensor = parameter.ds_tensor
    return part


def master_partitions(engine: Any) -> list[Tensor]:
    """What ZeRO-3's optimizer updates on this rank, for the placement proof."""
    return list(engine.optimizer.fp32_partitioned_groups_flat)


def loss_scale(engine: Any) -> float:
    return float(engine.optimizer.loss_scaler.cur_scale)


def set_loss_scale(engine: Any, scale: float, good_steps: int) -> None:
    """DeepSpeed restores these only from its own checkpoints, which do not move between layouts."""
    scaler = engine.optimizer.loss_scaler
    scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = scale, good_steps, -1


def use_plain_cpu() -> None:
    """Collectives over gloo rather than a kernel compiled on first use, and fp16 wherever torch has it."""
    from deepspeed.accelerator import get_accelerator, set_accelerator

    class PlainCpu(type(get_accelerator())):  # type: ignore[misc]
        def create_op_builder(self, name: str) -> Any:
            return None if name == "ShareMemCommBuilder" else super().create_op_builder(name)

        def is_fp16_supported(self) -> bool:
            return True

    set_accelerator(PlainCpu())
