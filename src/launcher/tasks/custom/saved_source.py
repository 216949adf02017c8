"""The copy of a task's code that a run keeps, and goes on with if the original changes."""

import importlib.util
import shutil
import sys
from pathlib import Path

from launcher.run.folder import RunFolder
from launcher.spec.schema import Spec


def save_task_source(folder: RunFolder, spec: Spec) -> None:
    from launcher.tasks.custom.loading import source_files

    root, files = source_files(spec)
    if root.is_relative_to(folder.task_source):
        return
    shutil.rmtree(folder.task_source, ignore_errors=True)
    for file in files:
        copy = folder.task_source / file.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _has_package_copy(folder: RunFolder, source: str) -> bool:
    """Otherwise the copy holds the task's file and its neighbours, with no package around them."""
    return not source.endswith(".py") and (folder.task_source / source.partition(".")[0]).is_dir()


def _original_root(folder: RunFolder, source: str) -> Path:
    """Where the files of the copy came from. Nothing is imported to find out."""
    if source.endswith(".py"):
        return Path(source).parent
    working_dir = folder.plan().working_dir
    if working_dir not in sys.path:
        sys.path.insert(0, working_dir)
    top, *inner = source.split(".")
    found = importlib.util.find_spec(top)
    place = found and next(iter(found.submodule_search_locations or [found.origin or ""]))
    root = Path(place).parent if place else Path(working_dir)
    return root if _has_package_copy(folder, source) else root.joinpath(*[top, *inner][:-1])


def changed_task_files(folder: RunFolder, spec: Spec) -> list[Path]:
    """The task's files that are gone, or differ from the copies saved with the run."""
    root = _original_root(folder, spec.task.source)
    pairs = [(copy, root / copy.relative_to(folder.task_source)) for copy in folder.task_source.rglob("*.py")]
    return [
        original for copy, original in pairs if not original.is_file() or original.read_bytes() != copy.read_bytes()
    ]


def with_saved_task(folder: RunFolder, spec: Spec) -> Spec:
    """The spec, made to load the saved copy of its task if the original has changed since."""
    if not changed_task_files(folder, spec):
        return spec
    source, name = spec.task.source, spec.task.class_name
    if _has_package_copy(folder, source):
        sys.path[:0] = [str(folder.task_source), str(Path.cwd())]
        return spec
    file = Path(source).name if source.endswith(".py") else f"{source.rpartition('.')[2]}.py"
    return spec.replace({"task.target": f"{folder.task_source / file}:{name}"})
