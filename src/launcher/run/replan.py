"""Planning smaller after a pass ran out of memory."""

from launcher.plan.schema import Plan
from launcher.run.checkpoints import newest_complete
from launcher.run.create import write_plan
from launcher.run.failure import TRIAL, Failure
from launcher.run.folder import RunFolder


def _smaller(plan: Plan, what: str) -> tuple[Plan, str] | None:
    """Only what the user left to `auto` shrinks, and none of it changes the result."""
    memory, reason = plan.spec.memory, f"{what} ran out of memory with "
    smallest = -(-plan.model.smallest_micro_batch // plan.context_size)
    if memory.micro_batch_tokens == "auto" and any(rank.micro_batch_tokens > smallest for rank in plan.ranks):
        ranks = tuple(
            rank.model_copy(update={"micro_batch_tokens": max(smallest, rank.micro_batch_tokens // 2)})
            for rank in plan.ranks
        )
        changes = {"ranks": ranks, "one_pass": False, "reasons": plan.reasons | {"micro_batch_tokens": reason + "more"}}
        return plan.model_copy(
            update=changes
        ), f"micro-batches of {max(rank.micro_batch_tokens for rank in ranks):,} tokens"
    if memory.activation_checkpointing == "auto" and plan.checkpointed_blocks < plan.model.blocks:
        reasons = plan.reasons | {"activation_checkpointing": reason + "fewer"}
        return plan.model_copy(
            update={"checkpointed_blocks": plan.model.blocks, "reasons": reasons}
        ), "gradient checkpointing in every block"
    if memory.tiled_mlp == "auto" and plan.model.can_tile and not plan.tiled_mlp:
        reasons = plan.reasons | {"tiled_mlp": reason + "whole ones"}
        return plan.model_copy(update={"tiled_mlp": True, "reasons": reasons}), "MLPs in tiles"
    return None


def plan_smaller(folder: RunFolder, failure: Failure) -> str | None:
    """Rewrite the plan and say how, if that could help. The predicted peak stays, as the record of what was wrong."""
    what = TRIAL if failure.phase == TRIAL else "the run"
    smaller = _smaller(folder.plan(), what) if failure.is_pass_out_of_memory else None
    if smaller is None:
        return None
    write_plan(folder, smaller[0])
    saved = newest_complete(folder)
    going_on = f"Going on from step {saved.step}" if saved else "Starting again"
    told = f"{what.capitalize()} ran out of memory. {going_on} with {smaller[1]}; the result is the same"
    told += f", but for {'; '.join(smaller[0].variations)}." if smaller[0].variations else "."
    folder.record_event("note", told)
    return told
