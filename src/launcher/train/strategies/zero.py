"""DeepSpeed ZeRO, stages 1 to 3, driven through its engine with the run's own `ds_config.json`."""

import json
import math
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero_state
from torch import Tensor, nn
from torch.nn import functional

from launcher.compat import deepspeed as internals
from launcher.errors import RunError, first_line
from launcher.models.experts import borrowed_parameters, fused_experts
from launcher.plan.schema import Plan
from launcher.run.checkpoints import Counters
from launcher.run.folder import RunFolder
from launcher.train.group import Group
from launcher.train.optimizer import (
    give_moments,
    make_optimizer,
    opaque_state,
    set_learning_rate,
    set_update_count,
)
from launcher.train.strategies.base import Reader, Strategy, Update

_READ_ELEMENTS = 2**26


class Zero(Strategy):
    """The engine clips, scales the loss and steps. Its state is saved by parameter name, as the others' is."""

    def __init__(self, plan: Plan, group: Group, folder: RunFolder) -> None:
        super().__init__(plan, group, folder)
        self.trained_dtype = self.compute_dtype  # ZeRO keeps the fp32 masters itself
        self.config = self._read_config()
        if not group.device.is_cuda:
            internals.use_plain_cpu()
        deepspeed.init_distributed(dist_init_required=False)

    def _read_config(self) -> dict[str, Any]:
        """Users may tune its buffer sizes, but not what decides the result."""
        plan, path = self.plan, self.folder.path / "ds_config.json"
        try:
            config: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise RunError(f"cannot read {path}: {first_line(error)}") from None
        expected = {"gradient_clipping": plan.spec.train.clip, "gradient_accumulation_steps": 1}
        found = {key: config.get(key) for key in expected}
        for precision in ("bf16", "fp16"):
            expected[precision] = plan.precision == precision
            found[precision] = config.get(precision, {}).get("enabled", False)
        for key, value in expected.items():
            if found[key] != value:
                raise RunError(
                    f"{path} has {key}: {found[key]}, and the plan has {value}.", "`launch resume` writes it anew."
                )
        return config

    def _partition(self, module: nn.Module) -> None:
        offloads = self.plan.offload == "all"
        deepspeed.zero.Init(
            module=module,
            config_dict_or_path=self.config,
            dtype=self.compute_dtype,
            remote_device="cpu" if offloads else None,
        )

    def shard(self, block: nn.Module) -> None:
        if self.plan.zero_stage == 3:
            self._partition(block)

    def wrap(self) -> None:
        # By default it would also raise some parameters to fp32, which the plan has not counted.
        exact = [f"{name}$" for name, each in self.root.named_buffers() if each.dtype == torch.float32]
        self.config["data_types"] = self.config.get("data_types", {}) | {"keep_in_fp32_modules": exact}
        if self.plan.zero_stage == 3:
            self._partition(self.root)
            for experts in fused_experts(self.root).values():
                for parameter in borrowed_parameters(experts):
                    deepspeed.zero.register_external_parameter(experts, parameter)
        self.parameters = self.trainable()
        self.optimizer = make_optimizer(
            self.train, [self.for_optimizer(name, each) for name, each in self.parameters.items()]
        )
        self.module = deepspeed.initialize(
            model=self.root, optimizer=self.optimizer, config=self.config, dist_init_required=False
        )[0]
        if self.plan.zero_stage < 3 and self.moment_names:
            # DeepSpeed maps state to parameters once, after its first group's step, and would miss a second group's.
            for flat in (flat for group in self.optimizer.param_groups for flat in group["params"]):
                give_moments(self.optimizer, flat, {kind: torch.zeros_like(flat) for kind in self.moment_names})

    def accumulate(self, batch: Any, weight: float, last: bool) -> dict[str, Tensor]:
        self.module.set_gradient_accumulation_boundary(last)
        sums: dict[str, Tensor] = self.module(batch)
        self.module.backward(sums["loss"] * (weight * self.group.size), scale_wrt_gas=False)  # ZeRO averages over ranks
        return sums

    def update(self, sums: Tensor, lr: float) -> Update:
        totals = self.group.sum_tensor(sums)
        if not math.isfinite(totals[0]):
            return Update(totals, math.nan)
        set_learning_rate(self.optimizer, lr)
        self.module.step()
        return Update(totals, float(self.module.get_global_grad_norm()) if self.module.was_step_applied() else math.inf)

    def end_evaluation(self) -> None:
        if self.plan.zero_stage == 3:
            self.module.empty_partition_cache()

    def local(self, parameter: nn.Parameter) -> Tensor:
        return internals.partition_of(parameter) if internals.is_partitioned(parameter) else parameter

    def whole(self, parameter: nn.Parameter) -> Tensor:
        if not internals.is_partitioned(parameter):
            return super().whole(parameter)
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().to(self.group.device.torch, copy=True)

    def measured_name(self) -> str:
        if not isinstance(self.module, deepspeed.DeepSpeedEngine):
            return type(self.module).__name__
        offloads = (self.module.zero_offload_optimizer() is not None, self.module.zero_offload_param() is not None)
        as_planned = offloads == (self.plan.offload != "none", self.plan.offload == "all")
        return f"zero{int(self.module.zero_optimization_stage())}" + (
            " with other offloading" if not as_planned else ""
        )

    def optimizer_elements(self) -> int:
        if self.plan.zero_stage == 3:
            return sum(flat.numel() for flat in internals.master_partitions(self.module))
        return sum(flat.numel() for group in self.optimizer.param_groups for flat in group["params"])

    @property
    def _kinds(self) -> tuple[str, ...]:
        return ("weights", *self.moment_names)

    def state(self) -> dict[str, Tensor]:
        """ZeRO's flat partitions cut across parameters. Each is gathered, and kept by the least burdened rank."""
        state, burdens = opaque_state(self.optimizer, self.train, self.group.rank), [0] * self.group.size
        for name, parameter in self.parameters.items():
            for kind in self._kinds:
                if kind == "weights":
                    whole = zero_state.safe_get_full_fp32_param(parameter)
                else:
                    whole = zero_state.safe_get_full_optimizer_state(parameter, kind)
                keeper = burdens.index(min(burdens))
                burdens[keeper] += whole.numel()
                if keeper == self.group.rank:
                    state[f"{kind}.{name}"] = whole.detach().to("cpu", copy=True)
        return state

    def _batches(self) -> Iterator[list[str]]:
        batch: list[str] = []
        for name in self.shapes:
            batch.append(name)
            if sum(self.shapes[each].numel() for each in batch) >= _READ_ELEMENTS:
                yield batch
                batch = []
        yield batch

    @torch.no_grad()
    def restore(self, read: Reader, weights_only: bool) -> None:
        kinds = ("weights",) if weights_only else self._kinds
        read({} if weights_only else opaque_state(self.optimizer, self.train, self.group.rank))
        for names in self._batches():
            values = {f"{kind}.{name}": torch.empty(self.shapes[name]) for name in names for kind in kinds}
            read(values)
            for key, value in values.items():
                kind, _, name = key.partition(".")
                self._set(self.parameters[name], kind, value)

    def _set(self, parameter: Any, kind: str, whole: Tensor) -> None:
        """The 16-bit working weights are a separate copy, and must be set too."""
        if self.plan.zero_stage < 3:
            if kind == "weights":
                zero_state.safe_set_full_fp32_param(parameter, whole)
                parameter.data.copy_(whole)
            else:
                zero_state.safe_set_full_optimizer_state(parameter, whole, kind)
            return
        # The setters for whole tensors fail where a size does not divide by the ranks.
        size = internals.partition_of(parameter).numel()
        part = whole.flatten()[self.group.rank * size : (self.group.rank + 1) * size]
        part = functional.pad(part, (0, size - len(part)))
        if kind == "weights":
            zero_state.safe_set_local_fp32_param(parameter, part)
            internals.partition_of(parameter).data.copy_(part)
        else:
            zero_state.safe_set_local_optimizer_state(parameter, part, kind)

    def set_counters(self, counters: Counters) -> None:
        set_update_count(self.optimizer, counters.updates)
        if self.plan.precision == "fp16":
            internals.set_loss_scale(self.module, counters.loss_scale, counters.good_steps)

    def loss_scale(self) -> float:
        return internals.loss_scale(self.module)
