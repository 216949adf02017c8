"""The runs that a result goes back to, for its card."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.errors import Refusal
from launcher.run.folder import RunFolder
from launcher.spec.run_as_model import run_behind
from launcher.spec.schema import Spec


class Ancestor(NamedTuple):
    """One run on the way from the first base."""

    name: str
    spec: Spec
    steps: int


def lineage(folder: RunFolder, spec: Spec, steps: int) -> list[Ancestor]:
    """The first one first, and this run last. It goes back as far as the runs' folders can still be read."""
    found, seen = [Ancestor(folder.path.name, spec, steps)], {folder.path}
    with suppress(Refusal):
        while (run := run_behind(start := spec.model.adapter or spec.model.name)) and run not in seen:
            earlier, place = RunFolder(run), Path(start or "")
            is_export = place.parent.parent == run and place.name.removeprefix("step-").isdigit()
            spec = earlier.plan().spec
            found.append(
                Ancestor(run.name, spec, int(place.name.removeprefix("step-")) if is_export else earlier.last_step())
            )
            seen.add(run)
    return found[::-1]
