"""One file for each way of spreading training over devices."""

from launcher.plan.schema import Plan
from launcher.run.folder import RunFolder
from launcher.train.group import Group
from launcher.train.strategies.base import Strategy
from launcher.train.strategies.ddp import Ddp
from launcher.train.strategies.expert_fsdp import ExpertFsdp
from launcher.train.strategies.fsdp import Fsdp
from launcher.train.strategies.single import Single


def make_strategy(plan: Plan, group: Group, folder: RunFolder) -> Strategy:
    if plan.zero_stage:
        from launcher.train.strategies.zero import Zero  # importing DeepSpeed takes seconds

        return Zero(plan, group, folder)
    if plan.mesh.preset.uses_fsdp:
        return (ExpertFsdp if plan.expert_size > 1 else Fsdp)(plan, group, folder)
    return Ddp(plan, group, folder) if plan.world_size > 1 else Single(plan, group, folder)
