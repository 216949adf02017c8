"""Whether a run tries its fullest micro-batch before step 1."""

from launcher.plan.schema import Plan

_LONG_SECONDS = 2.0
_ALIKE, _ROOMY = 0.9, 0.5


def tries_fullest(plan: Plan) -> bool:
    """It does, unless that would take long and show little: step 1 is as full, or half the memory is to spare."""
    data = plan.data
    if not (data and plan.tokens_per_second):
        return True
    seconds = sum(rank.micro_batch_tokens for rank in plan.ranks) / plan.tokens_per_second
    are_alike = data.tokens >= _ALIKE * data.examples * plan.model.smallest_micro_batch
    is_roomy = all(rank.peak_bytes + rank.headroom_bytes <= _ROOMY * rank.capacity_bytes for rank in plan.ranks)
    return seconds < _LONG_SECONDS or not (is_roomy or (are_alike and not plan.sampling and not plan.spec.model.media))
