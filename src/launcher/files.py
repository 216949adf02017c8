"""Writing files so that a crash leaves either the old content or the new."""

import errno
import fcntl
import glob
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from launcher.errors import Refusal


def local_path(what: str, text: str | os.PathLike[str]) -> Path:
    """An absolute path to write to. A URL would become a folder named `s3:`, and `Path` drops one of its slashes."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*:/", given := os.fspath(text)):
        raise Refusal(
            f"{what} is a place on this machine, and {given} is a URL.",
            "Give a local or mounted one, and copy it there afterwards.",
        )
    return Path(os.path.abspath(os.path.expanduser(given)))  # drops `..` but keeps links


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def partial_path(final: Path) -> Path:
    return final.with_name(f".{final.name}.partial")


def remove_folder(folder: Path) -> None:
    """Take the name away first, so that a half-deleted folder is never mistaken for a whole one."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        folder.rename(doomed)
        shutil.rmtree(doomed)


def publish_folder(partial: Path, final: Path) -> None:
    for path in (*partial.rglob("*"), partial):
        sync(path)
    remove_folder(final)
    partial.rename(final)
    sync(final.parent)


@contextmanager
def building_folder(final: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `final` only if the block succeeds."""
    partial = partial_path(final)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish_folder(partial, final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def filling_folder(target: Path, last: str) -> Iterator[Path]:
    """Like `building_folder`, for an empty folder of the user's choice, which only one process may fill.

    It may be a link or a mount point, which cannot be replaced, so the files are made inside it and then moved up.
    The one named `last` arrives last, so that a reader finds all of them or no model.
    """
    place = target.resolve()
    partial, lock, is_new = place / ".partial", place / ".lock", not place.exists()

    def refuse_if_used() -> None:
        if not place.is_dir() or {entry.name for entry in place.iterdir()} - {partial.name, lock.name, "lost+found"}:
            raise Refusal(f"{target} exists already.", "Remove it, or choose another place with --out.")

    with suppress(FileExistsError):
        place.mkdir(parents=True)
    refuse_if_used()
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(lock, wait=False))
        except BlockingIOError:
            raise Refusal(f"another export is writing to {target}.", "Choose another place with --out.") from None
        try:
            refuse_if_used()  # by one that finished in the meantime
            with building_folder(partial / "files") as building:
                yield building
            for file in sorted((partial / "files").iterdir(), key=lambda file: file.name == last):
                file.rename(place / file.name)
            sync(place)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            lock.unlink(missing_ok=True)
            if is_new:
                with suppress(OSError):  # it stays if it was filled
                    place.rmdir()


def matching(pattern: str) -> Iterator[Path]:
    """A glob's files. The folders that it starts with are names, if they exist, even with brackets in them."""
    root = next((folder for folder in Path(pattern).parents if folder.is_dir()), Path())
    return (root / name for name in glob.iglob(str(Path(pattern).relative_to(root)), root_dir=root, recursive=True))


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[None]:
    """Hold a lock that the kernel drops when the process dies. Without `wait`, raises BlockingIOError if it is held."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise Refusal(
                f"the file system of {path.parent} has no file locks, which keep two jobs from writing there at once.",
                "Point hardware.runs_dir and hardware.cache_dir at one that has (Lustre: mounted with `flock`).",
            ) from error
        yield
