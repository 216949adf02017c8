"""Which files a path, a glob or a folder's split stands for."""

import re
from pathlib import Path

from launcher.decoding import COMPRESSED
from launcher.errors import Refusal
from launcher.files import matching
from launcher.units import listed

_KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **{f".{kind}": kind for kind in ("json", "csv", "tsv", "parquet")},
}
_ABOUT_THE_DATA = re.compile(r"readme\b.*|readme_.*|licen[sc]e(-.*|\..*)?|dataset_infos?\..*", re.IGNORECASE)
_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
_FILLERS = ("data", "dataset", "set", "split", "part", "shard", "of", "v")


def _uncompressed(path: Path) -> Path:
    name = Path(path.name.lower())
    return Path(name.stem) if name.suffix in COMPRESSED else name


def kind_of(path: Path) -> str | None:
    return _KINDS.get(_uncompressed(path).suffix)


def find_files(name: str, split: str) -> tuple[list[Path], list[str]]:
    """The files, and notices about those that a user might expect otherwise."""
    path = Path(name)
    if path.is_dir():
        return _folder_files(path, split)
    matches = [path] if path.exists() else sorted(matching(name))
    files = [match for match in matches if match.is_file()]
    if not files:
        raise Refusal(f"there is no data at {name}.", "Give a file, a folder, a glob or a hub id.")
    if split != "train":
        raise Refusal(f"{name} names files, which have no split {split!r}.", "Give the folder, or that split's file.")
    for file in files:
        if kind_of(file) is None:
            raise Refusal(f"{file} is not a kind of file that can be read.", f"Save it as {', '.join(sorted(_KINDS))}.")
    return files, []


def named_files(folder: Path, patterns: tuple[str, ...]) -> tuple[list[Path], list[str]]:
    if not folder.is_dir():
        raise Refusal(f"data.files names files inside a folder or a hub data set, and {folder} is neither.")
    return [file for pattern in patterns for file in find_files(str(folder / pattern), "train")[0]], []


def _words(file: Path) -> list[list[str]]:
    """Of each folder's name, and of the file's."""
    names = [*file.parent.parts, _uncompressed(file).stem]
    words = (re.findall(r"[^\W\d_]+", re.sub(r"-of-\d+.*", "", name.lower())) for name in names)
    return [[word for word in each if word not in _FILLERS] for each in words]


def _mentioned_split(file: Path) -> str | None:
    return next((word for words in _words(file) for word in words if word in _SPLITS), None)


def _named_split(file: Path) -> str | None:
    """As in `test.jsonl`, `gsm8k_test_2.csv` and `test/a.txt`, but not `soil_test_kits.csv`."""
    return next((words[-1] for words in _words(file) if words and words[-1] in _SPLITS), None)


def _folder_files(folder: Path, split: str) -> tuple[list[Path], list[str]]:
    """Files that are named for no split are training data."""
    inner = [file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file()]
    visible = [file for file in inner if not any(part.startswith((".", "__MACOSX", "~$")) for part in file.parts)]
    files = [file for file in visible if kind_of(file) and not _ABOUT_THE_DATA.fullmatch(file.name)]
    if not files:
        raise Refusal(f"{folder} holds no data files.", f"These kinds are read: {', '.join(sorted(_KINDS))}.")
    # Beside `train_prefs.json`, `test_prefs.json` is a split too.
    has_splits = any(_mentioned_split(file) == "train" for file in files)
    splits = {file: _named_split(file) or (_mentioned_split(file) if has_splits else None) or "train" for file in files}
    chosen = [file for file in files if splits[file] == split]
    if not chosen:
        present = ", ".join(sorted(set(splits.values())))
        raise Refusal(
            f"{folder} has no files for the split {split!r}, only for {present}.", "Choose one with data.split."
        )
    told = {
        "Left out as another split": [file for file in files if splits[file] != split],
        "Left out as not data": [file for file in visible if file not in splits],
        "Trained on, though the name mentions a split": [
            file for file in chosen if _mentioned_split(file) not in (None, "train")
        ],
    }
    notices = [f"{why}: {listed(map(str, some))}." for why, some in told.items() if some and split == "train"]
    return [folder / file for file in chosen], notices
