"""A run that goes on and learns nothing, as its logged figures show."""

import re
from pathlib import Path

from launcher.doctor.finding import Finding, Place

_NUMBER = r"""['"]?\s*[:= ]\s*['"]?((?:nan|inf)\b|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"""
LOSS = re.compile(rf"(?<![\w/])loss{_NUMBER}(?![\d.]* [*/+] )", re.IGNORECASE)  # and not a line of source
_NORM = re.compile(rf"\bgrad_norm{_NUMBER}")
_EVAL_LOSS = re.compile(rf"eval_loss{_NUMBER}")
_LOSS_SCALE = re.compile(r"Skipping step.*reducing (?:loss scale )?to (\d+(?:\.\d+)?)")
_NOT_FINITE, _ZERO = ("nan", "inf"), ("0.0",)
_STEPS_JUDGED = 3
# fp16 skips a few steps while it finds its loss scale, and logs their norms as NaN.
_NAN_NORMS_JUDGED, _HOPELESS_SCALE, _STEPS_RECOVERED = 20, 2, 20
_AGAINST_OVERFLOW = "Use bf16, or fp32 on cards without it."
_AGAINST_NAN = "In place of fp16, use bf16 or fp32. Lower the learning rate, and look for batches with no label."


def _end_in(values: list[str], kinds: tuple[str, ...], count: int) -> bool:
    return len(values) >= count and all(str(abs(float(each))) in kinds for each in values[-count:])


def check_learning(path: Path, tail: str) -> Finding | None:
    log = Place(str(path))
    scales, losses, norms = _LOSS_SCALE.findall(tail), LOSS.findall(tail), _NORM.findall(tail)
    has_recovered = len(LOSS.findall(tail.rpartition("Skipping step")[2])) >= _STEPS_RECOVERED
    if scales and float(scales[-1]) <= _HOPELESS_SCALE and not has_recovered:
        message = f"Step after step overflowed fp16 and was skipped, down to a loss scale of {scales[-1]}."
        return log.error("every-step-skipped", f"{message} Those steps learnt nothing.", _AGAINST_OVERFLOW)
    if _end_in(losses, _NOT_FINITE, _STEPS_JUDGED):
        return log.error("not-finite", "The loss has become NaN, and stays so.", _AGAINST_NAN)
    if _end_in(losses, _NOT_FINITE, 1) or _end_in(_EVAL_LOSS.findall(tail), _NOT_FINITE, 1):
        return log.warning("not-finite", "The last loss of training or evaluation is NaN.", _AGAINST_NAN)
    hides_a_nan = _end_in(losses, _ZERO, 1) and _end_in(norms, _NOT_FINITE, 1)  # the Trainer logs a NaN loss as 0
    if hides_a_nan or _end_in(norms, _NOT_FINITE, _NAN_NORMS_JUDGED):
        return log.warning("not-finite", "The gradients are NaN.", _AGAINST_NAN)
    # Objectives with rewards start at 0, where the model is still its reference.
    if _end_in(losses, _ZERO, _STEPS_JUDGED) and "reward" not in tail:
        message = "The loss is exactly 0, which is how the Trainer logs NaN, and batches with every label masked."
        return log.warning("loss-is-zero", message, _AGAINST_NAN)
    if _end_in(norms, _ZERO, _STEPS_JUDGED):
        fix = "Check what is frozen, and pass use_reentrant=False to checkpointing. With rewards, check that they vary."
        return log.warning("no-gradient", "The gradient is exactly 0, step after step.", fix)
    return None
