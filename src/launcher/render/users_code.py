"""The user's own Python files that a job needs on another machine."""

import importlib.machinery
from collections.abc import Callable
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from launcher.errors import Refusal, first_line
from launcher.spec.schema import Spec


def _keys(spec: Spec) -> list[str]:
    return ["eval.score", "task.target", *spec.chosen_objective.path_keys]


def _sources(spec: Spec) -> list[str]:
    """Of each `file.py:NAME` and `module:NAME`."""
    values = [spec.get(key) for key in _keys(spec)]
    entries = [entry for value in values for entry in (value if isinstance(value, tuple) else [value]) if entry]
    return list(filter(None, (entry.rpartition(":")[0] for entry in entries)))


class _Finder(ModuleFinder):
    def find_module(self, name: str, path: Any, parent: Any = None) -> Any:
        """It takes no folder that lacks an `__init__.py`. Most, such as `wandb/`, only share a library's name."""
        found = importlib.machinery.PathFinder.find_spec(name, path or self.path)
        if not found or found.loader:
            return super().find_module(name, path, parent)
        folders = [Path(each, name) for each in path or self.path]
        if folder := next((each for each in folders if any(each.glob("*.py"))), None):
            raise Refusal(
                f"{folder} has no __init__.py, so its modules cannot travel with the job.", "Add an empty one."
            )
        raise ImportError(name)


def code_files(spec: Spec, working_dir: str) -> set[Path]:
    """With what they import from their own folders. Nothing is run to find out. Installed modules are left out."""
    files: set[Path] = set()
    for source in _sources(spec):
        is_file = source.endswith(".py")
        finder = _Finder([str(Path(source).parent) if is_file else working_dir])
        try:
            if is_file:
                finder.run_script(source)
            elif importlib.machinery.PathFinder.find_spec(source.partition(".")[0], [working_dir]):
                finder.import_hook(source)
        except (OSError, SyntaxError, ImportError) as error:
            raise Refusal(f"cannot gather what {source} imports: {first_line(error)}") from None
        files |= {Path(file) for module in finder.modules.values() if (file := vars(module)["__file__"])}
    return files


def with_code_moved(spec: Spec, moved: Callable[[str], Path]) -> Spec:
    def entry(text: str | None) -> str | None:
        source, _, name = (text or "").rpartition(":")
        return f"{moved(source)}:{name}" if source.endswith(".py") else text

    values = {key: spec.get(key) for key in _keys(spec)}
    return spec.replace(
        {key: tuple(map(entry, each)) if isinstance(each, tuple) else entry(each) for key, each in values.items()}
    )


def local_inputs(spec: Spec) -> list[tuple[str, str]]:
    """Each key that names a model or data by its path, with that path."""
    keys = (
        "model.name",
        "model.adapter",
        "reference",
        "teacher",
        "data.path",
        "data.media_dir",
        "eval.path",
        "eval.media_dir",
    )
    named = [(key, spec.get(key)) for key in keys]
    named += [("data.sources", path) for source in spec.data.sources for path in (source.path, source.media_dir)]
    named += [("rl.reward", entry) for entry in spec.get("rl.reward") if ":" not in entry]
    return [(key, path) for key, path in named if path and path.startswith("/")]
