"""A run's copy in `checkpoint.copy_to`. It is laid out as the run folder is.

A store cannot rename, so each checkpoint and the result get a marker once all their files have arrived.
"""

import json
import posixpath
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.errors import Refusal, first_line
from launcher.files import building_folder, write_atomically
from launcher.run.checkpoints import MANIFEST, Checkpoint, newest_complete
from launcher.run.folder import RunFolder
from launcher.spec.run_as_model import STAGES_FILE

ORIGIN, RESULT_MARKER = "origin.json", "model/.whole"
_OWN_FOLDERS = ("inputs", "task")


def is_url(text: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+.-]*://", text))


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # each store's library has its own
        raise Refusal(f"cannot use {url}: {type(error).__name__}: {first_line(error)}") from None


def check_library(url: str) -> None:
    import fsspec

    with _reaching(url):
        fsspec.get_filesystem_class(url.partition("://")[0])


def _small_files(folder: RunFolder) -> list[Path]:
    """All but the checkpoints, the result, the logs, and what is made again when it is needed."""
    files = [*folder.path.iterdir(), *(each for name in _OWN_FOLDERS for each in (folder.path / name).rglob("*"))]
    kept = [each for each in files if each.is_file() and not each.name.startswith(".") and each.suffix != ".pyc"]
    return sorted(kept, key=lambda each: each == folder.plan_file)


class Store:
    """Every method raises `Refusal` where the store fails. `on_progress` is called as bytes move."""

    def __init__(self, url: str, on_progress: Callable[[], None] = lambda: None) -> None:
        import fsspec

        self.url, self.on_progress = url, on_progress
        with _reaching(url):
            self.files, self.root = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)

    def _at(self, *names: str) -> str:
        return posixpath.join(self.root, *names)

    def _read(self, name: str) -> bytes | None:
        try:
            content: bytes = self.files.cat_file(self._at(name))
            return content
        except FileNotFoundError:
            return None

    def _write(self, name: str, content: bytes | Path) -> None:
        from fsspec.callbacks import Callback

        if not getattr(self.files, "async_impl", False):  # object stores have no folders, and would make a bucket
            self.files.makedirs(posixpath.dirname(self._at(name)), exist_ok=True)
        if isinstance(content, Path):
            callback = Callback(hooks={"progress": lambda *_, **__: self.on_progress()})
            self.files.put_file(str(content), self._at(name), callback=callback)
        elif getattr(self.files, "async_impl", False):
            self.files.pipe_file(self._at(name), content)
        else:  # where a file that is half written could be seen
            self.files.pipe_file(partial := self._at(f"{name}.partial"), content)
            self.files.mv(partial, self._at(name))
        self.on_progress()

    def _names(self, prefix: str = "") -> list[str]:
        return [posixpath.relpath(each, self.root) for each in self.files.find(self._at(prefix).rstrip("/"))]

    def _remove(self, prefix: str, marker: str) -> None:
        for name in sorted(self._names(prefix), key=lambda name: name != marker):
            self.files.rm_file(self._at(name))

    def _write_folder(self, files: dict[str, Path], marker: str, content: bytes) -> None:
        if self._read(marker) == content:
            return
        self._remove(posixpath.dirname(marker), marker)
        for name, file in sorted(files.items()):
            self._write(name, file)
        self._write(marker, content)

    def origin(self) -> dict[str, Any] | None:
        """The `path` of the folder that it is a copy of, with the `run_id`, or the `stages` that it holds."""
        with _reaching(self.url):
            return dict(json.loads(found)) if (found := self._read(ORIGIN)) else None

    def claim(self, origin: dict[str, Any]) -> None:
        """It writes, and so shows that the store works. It takes over only a place whose run saved nothing."""
        with _reaching(self.url):
            found, names = self.origin(), self._names()
            is_used = any(name.endswith(MANIFEST) for name in names) if found else bool(names)
            if found != origin and is_used:
                raise Refusal(
                    f"{self.url} holds " + (f"another run, which was in {found['path']}." if found else "other files."),
                    f"Go on with that one with `launch resume {self.url}`, or"
                    if found
                    else "Nothing there is overwritten:",
                    "give checkpoint.copy_to a place of its own.",
                )
            self._write(ORIGIN, json.dumps(origin).encode())

    def move_origin(self, path: Path) -> None:
        with _reaching(self.url):
            self._write(ORIGIN, json.dumps((self.origin() or {}) | {"path": str(path)}).encode())

    def put_small_files(self, folder: RunFolder) -> None:
        with _reaching(self.url):
            for file in _small_files(folder):
                self._write(str(file.relative_to(folder.path)), file.read_bytes())  # whole, as it may be growing

    def put_checkpoint(self, checkpoint: Checkpoint) -> None:
        prefix = f"checkpoints/{checkpoint.path.name}"
        with _reaching(self.url):
            files = {f"{prefix}/{name}": checkpoint.path / name for name in checkpoint.manifest().files}
            self._write_folder(files, f"{prefix}/{MANIFEST}", (checkpoint.path / MANIFEST).read_bytes())

    def put_result(self, folder: RunFolder) -> None:
        with _reaching(self.url):
            files = {str(each.relative_to(folder.path)): each for each in folder.model.rglob("*") if each.is_file()}
            self._write_folder(files, RESULT_MARKER, str(folder.last_step()).encode())

    def _steps(self, names: Iterable[str], whole: bool) -> list[int]:
        """Newest first."""
        found = (re.fullmatch(rf"checkpoints/step-(\d+)/{MANIFEST if whole else '.+'}", name) for name in names)
        return sorted({int(match[1]) for match in found if match}, reverse=True)

    def newest_step(self) -> int:
        with _reaching(self.url):
            return max(self._steps(self._names("checkpoints"), whole=True), default=0)

    def prune(self, newest: int, kept: Collection[int]) -> None:
        """Call it once `newest` is whole there."""
        with _reaching(self.url):
            for step in self._steps(self._names("checkpoints"), whole=False):
                if step < newest and step not in kept:
                    self._remove(f"checkpoints/step-{step}", f"checkpoints/step-{step}/{MANIFEST}")

    def _get(self, names: Iterable[str], prefix: str, target: Path) -> None:
        for name in (name for name in names if name.startswith(prefix) and name != RESULT_MARKER):
            if not (file := target / name.removeprefix(prefix)).resolve().is_relative_to(target.resolve()):
                raise Refusal(f"{self.url} has a file named {name}, which would land outside the run folder.")
            file.parent.mkdir(parents=True, exist_ok=True)
            self.files.get_file(self._at(name), str(file))

    def get_run(self, path: Path) -> None:
        """Only what is whole. The folder appears once all of that has arrived."""
        with _reaching(self.url), building_folder(path) as partial:
            names = self._names()
            if "plan.json" not in names:
                raise Refusal(f"{self.url} has no plan.json, so its run never began.")
            small = [
                name for name in names if ("/" not in name and name != ORIGIN) or name.split("/")[0] in _OWN_FOLDERS
            ]
            self._get(small, "", partial)
            steps = self._steps(names, whole=True)
            for prefix in (f"checkpoints/step-{step}/" for step in steps):
                self._get(names, prefix, partial / prefix)
            folder = RunFolder(partial)
            has_result = bool(steps) and self._read(RESULT_MARKER) == str(steps[0]).encode()
            if is_finished := has_result and folder.status().state == "finished":
                self._get(names, "model/", folder.model)
            state = "finished" if is_finished else "stopped" if steps else "planned"
            folder.set_status(state=state, job=None, job_folder=None, after=None)


def store_of(folder: RunFolder, url: str, on_progress: Callable[[], None] = lambda: None) -> Store:
    """Each stage has a place of its own."""
    return Store(f"{url.rstrip('/')}/{folder.path.name}" if folder.stages() else url, on_progress)


def claim_store(folder: RunFolder, url: str) -> None:
    """For this run, or for all the stages that it is one of."""
    if stages := folder.stages():
        first, names = stages[0].plan().run_id, [each.path.name for each in stages]
        Store(url).claim({"path": str(folder.path.parent), "run_id": first, "stages": names})
    for each in stages or [folder]:
        (store := store_of(each, url)).claim({"path": str(each.path), "run_id": each.plan().run_id})
        if not store.newest_step():  # or they might not be those of its checkpoint
            store.put_small_files(each)


def fetch(url: str, target: Path | None) -> Path:
    """Into `target`, or where the run was. A folder there that is as far as the copy is left as it is."""
    if (origin := (store := Store(url)).origin()) is None:
        raise Refusal(f"{url} holds no run.", "Give the URL that the run had as checkpoint.copy_to.")
    root = target or Path(origin["path"])
    parts = {root / name: Store(f"{url.rstrip('/')}/{name}") for name in origin.get("stages", ())} or {root: store}
    for path, part in parts.items():
        folder, there = RunFolder(path), part.origin() or {}
        if folder.plan_file.exists() and folder.plan().run_id == there.get("run_id"):
            if (saved := newest_complete(folder)) and saved.step >= part.newest_step():
                continue
            if folder.is_in_use():
                raise Refusal(f"{path} is in use by another launch.")
            shutil.move(
                path,
                next(
                    each
                    for number in range(1, 1000)
                    if not (each := path.with_name(f"{path.name}-older-{number}")).exists()
                ),
            )
        elif path.exists() and any(path.iterdir()):
            raise Refusal(
                f"{path} holds something else than the run at {url}.", "Choose another place with output_dir."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        part.get_run(path)
    if "stages" in origin:
        write_atomically(root / STAGES_FILE, json.dumps({"format": 1, "stages": origin["stages"]}, indent=2) + "\n")
    for path, part in {root: store, **parts}.items() if root != Path(origin["path"]) else ():
        part.move_origin(path)
    return root
