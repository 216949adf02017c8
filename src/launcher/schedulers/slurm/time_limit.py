"""A job's time limit, from the time that its run is predicted to take."""

import math

from launcher.schedulers.slurm import commands
from launcher.spec.quantities import seconds
from launcher.spec.schema import Slurm
from launcher.units import counted, duration

_START_UP, _ROUNDED_TO = 15 * 60, 15 * 60  # tokenising, loading, the trial step, and writing the result


def limit_seconds(text: str) -> float:
    """Slurm's spellings: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Zero and words mean no limit."""
    days, dash, clock = text.rpartition("-")
    if not clock[:1].isdigit():
        return math.inf
    parts = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False)) or math.inf


def choose_limit(site: Slurm, likely: float | None, factor: float) -> tuple[str | None, str]:
    """`hardware.slurm.time`, and what to tell the user. The run takes `likely` seconds, within `factor` either way."""
    if any(each.startswith(("--time=", "--time ", "-t")) for each in site.directives):
        return site.time, "The time limit is that of hardware.slurm.directives."
    if likely is None:
        whose = site.time or "the partition's default"
        return site.time, f"The time limit is {whose}. The run's length is unknown, so requeues cannot be foreseen."
    overhead = _START_UP + seconds(site.grace)
    text, why = site.time, "as asked"
    if text is None:
        wanted = math.ceil((likely * factor + overhead) / _ROUNDED_TO) * _ROUNDED_TO
        most = commands.most_time(site.partition)
        hours, minutes = divmod(wanted // 60, 60)
        text, why = f"{hours}:{minutes:02}:00", "from the top of the predicted range; hardware.slurm.time sets another"
        if most and limit_seconds(most) < wanted:
            text, why = most, "the partition's most"
    told = f"Training should take {duration(likely / factor)} to {duration(likely * factor)}. "
    told += f"The time limit is {text}, {why}."
    if (useful := limit_seconds(text) - overhead) <= 0:
        return text, f"{told} That may leave no time to train after the start-up and hardware.slurm.grace."
    fewest, most_requeues = (max(math.ceil(each / useful) - 1, 0) for each in (likely / factor, likely * factor))
    span = f"{fewest} to " if fewest < most_requeues else ""
    return text, f"{told} Expect {span}{counted(most_requeues, 'requeue') if most_requeues else 'no requeue'}."
