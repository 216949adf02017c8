"""Finding recipes and hardware files by name. The user's own win over the shipped ones."""

import difflib
import os
from pathlib import Path
from typing import Literal

from launcher import shipped
from launcher.decoding import open_text
from launcher.errors import Refusal

Kind = Literal["recipe", "hardware"]
FOLDERS: dict[Kind, Path] = {"recipe": Path("recipes"), "hardware": Path("conf/hardware")}
_SUFFIXES = (".yaml", ".yml")


def _named_files(folder: Path) -> dict[str, Path]:
    return {path.stem: path.resolve() for suffix in _SUFFIXES for path in sorted(folder.glob(f"*{suffix}"))}


def available(kind: Kind) -> dict[str, Path]:
    return _named_files(shipped.ROOT / FOLDERS[kind]) | _named_files(FOLDERS[kind])


def is_shipped(path: Path) -> bool:
    return path.parent in (shipped.ROOT / folder for folder in FOLDERS.values())


def find(kind: Kind, name: str, parent: Path | None = None) -> Path:
    """The file for a name or path. `parent` is the file whose `defaults:` list asks for it."""
    places = [_named_files(FOLDERS[kind]), _named_files(shipped.ROOT / FOLDERS[kind])]
    if parent:
        places.insert(0, _named_files(parent.parent))
    for files in places:
        # A user's file may build on the shipped one of the same name.
        if name in files and files[name] != parent:
            return files[name]
    path = (parent.parent if parent else Path()) / Path(name).expanduser()
    for file in (path, path / f"{kind}.yaml"):
        if os.path.isfile(file):
            return file.resolve()
    if name and os.path.isdir(path) and (inside := sorted(map(str, path.glob("*.yaml")))):
        raise Refusal(f"{path} is a folder without a {kind}.yaml.", f"Choose from: {', '.join(inside)}.")
    names = sorted(available(kind))
    close = difflib.get_close_matches(Path(name).stem, names, n=1)
    raise Refusal(
        f"{f'{parent}: ' if parent else ''}there is no {kind} named {name!r}, and no such file.",
        f"Did you mean {kind}={close[0]}?" if close else f"Choose from: {', '.join(names)}.",
    )


def summary(path: Path) -> str:
    """A file's opening comment line."""
    with open_text(path) as file:
        line = file.readline(500).strip()
    return line.lstrip("# ") if line.startswith("#") else ""
