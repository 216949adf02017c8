"""One folder for each batch scheduler. Only this package knows which one a run has."""

from launcher.errors import Refusal
from launcher.plugins import choices
from launcher.schedulers.base import RunningJob, Scheduler
from launcher.spec.schema import Hardware


def _schedulers() -> list[Scheduler]:
    return [kind() for kind in choices(__name__, first="slurm", inner="scheduler").values()]


def scheduler_of(hardware: Hardware) -> Scheduler:
    """Slurm, unless the hardware asks for another."""
    default, *others = _schedulers()
    return next((each for each in others if each.serves(hardware)), default)


def enclosing_job() -> RunningJob | None:
    """The job that this process runs in, if any."""
    return next(filter(None, (each.enclosing_job() for each in _schedulers())), None)


def require_job() -> RunningJob:
    job = enclosing_job()
    if job is None:
        raise Refusal(
            "`launch job` runs inside a scheduler's job.",
            "Use `launch submit`, or `sbatch scripts/slurm/multinode.sh`.",
        )
    return job
