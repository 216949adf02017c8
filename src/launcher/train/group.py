"""The ranks of a run, and the few things that they settle among themselves."""

import os
import time
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from launcher.compat.torch import process_groups
from launcher.errors import RunError
from launcher.hardware.network import check_interface, interface_towards
from launcher.plan.schema import Plan
from launcher.spec.quantities import seconds
from launcher.train.device import Device
from launcher.train.watchdog import SLOW_PHASES

T = TypeVar("T")
_TEST_ELEMENTS = 2**20
_LONGEST_SUSPENSION = timedelta(days=20)  # in milliseconds, it still fits in 32 bits


class Group:
    """Even one process forms a group, so that no code path depends on the number of ranks."""

    def __init__(self, plan: Plan) -> None:
        self.rank, self.size = int(os.environ.get("RANK", 0)), plan.world_size
        self.mine = plan.ranks[self.rank]
        self.local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
        if self.local_rank != self.mine.local_rank:
            raise RunError(
                f"rank {self.rank} is number {self.local_rank} on its node, "
                f"and the plan has it at {self.mine.local_rank}."
            )
        self.device = Device(plan, self.mine)
        if not dist.is_initialized():
            self._connect(plan)

    def _connect(self, plan: Plan) -> None:
        # gloo would go by the host's name, which often resolves to loopback, or not at all.
        if interface := interface_towards(os.environ["MASTER_ADDR"] if plan.nodes > 1 else "127.0.0.1"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        check_interface(os.environ.get("GLOO_SOCKET_IFNAME"))
        # Longer than the watchdog's, which says more.
        timeout = timedelta(
            seconds=2 * SLOW_PHASES * seconds(plan.spec.hardware.hang_timeout)
            + seconds(plan.spec.hardware.start_timeout)
        )
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if self.size == 1 else {}
        dist.init_process_group(self.device.backend, timeout=timeout, **alone)  # type: ignore[arg-type]

    def leave_hangs_to_the_watchdog(self) -> None:
        """torch's own time limits run on while a job is suspended. FSDP and DeepSpeed make groups with their own."""
        for group in process_groups():
            group.set_timeout(_LONGEST_SUSPENSION)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        # A large copy in one of gloo's threads starts more OpenMP threads. With more of those than cores, each sleeps
        # between operations, which halves the speed of small ones on a CPU.
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, device=torch.device("cpu"))
        return values[0]

    def barrier(self) -> None:
        self.sum([0.0])

    def sum(self, values: list[float]) -> list[float]:
        """On the host, so that the device is not waited for."""
        return self.sum_tensor(torch.tensor(values, dtype=torch.float64))

    def sum_tensor(self, values: torch.Tensor) -> list[float]:
        if self.size > 1:
            dist.all_reduce(values)
        return values.tolist()

    def test_all_reduce(self) -> float:
        """Seconds for one all-reduce on the devices, whose result is checked. The first only opens the connections."""
        for _ in range(2):
            values = torch.full((_TEST_ELEMENTS,), self.rank + 1.0, device=self.device.torch)
            started = time.perf_counter()
            dist.all_reduce(values)
            if not bool((values == self.size * (self.size + 1) / 2).all()):
                raise RunError(
                    "a test all-reduce returned wrong values, so gradients would be corrupted.",
                    "On consumer cards this is broken peer-to-peer: add hardware.env.NCCL_P2P_DISABLE=1.",
                )
        return time.perf_counter() - started
