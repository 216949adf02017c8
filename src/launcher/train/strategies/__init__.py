"""One file for each way of spreading training over devices."""

from launcher.plan.schema import Plan
from launcher.run.folder import RunFolder
from launcher.train.group import Group
from launcher.train.strategies.base import Strategy
from launcher.train.strategies.ddp import Ddp
from launcher.train.strategies.fsdp import Fsdp
from launcher.train.strategies.single import Single


def make_strategy(plan: Plan, group: Group, folder: RunFolder) -> Strategy:
    if plan.zero_stage:
        from launcher.train.strategies.zero import Zero  # importing DeepSpeed takes seconds

        return Zero(plan, group, folder)
    native: dict[str, type[Strategy]] = {"single": Single, "ddp": Ddp, "fsdp": Fsdp, "hsdp": Fsdp}
    return native[plan.strategy](plan, group, folder)
