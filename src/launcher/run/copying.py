"""Sending a run's checkpoints and its result to `checkpoint.copy_to`, beside the training."""

import threading
import time
from collections.abc import Callable

from launcher.errors import Refusal
from launcher.run.checkpoints import list_checkpoints
from launcher.run.folder import RunFolder
from launcher.run.store import claim_store, store_of

_RETRY_SECONDS = 30
_LAST_TRIES = 3


class Copier:
    """Rank 0 calls `begin` before it loads, `wake` after each save, and `finish` at its end.

    Each round sends the newest checkpoint first. So a slow store misses some, and never falls further behind.
    """

    def __init__(self, folder: RunFolder, url: str, note: Callable[[str], None]) -> None:
        self.folder, self.url, self.note = folder, url, note
        self.copying: int | None = None
        """The step that must not be pruned just now."""
        self._asked = self._done = self._failures = 0
        self._is_claimed, self._progress_at, self._woken = False, time.monotonic(), threading.Event()

    def begin(self) -> None:
        """A run that has something to go on from is not held up by an outage."""
        try:
            self._claim()
        except Refusal as refusal:
            if refusal.details or not list_checkpoints(self.folder):
                raise Refusal(f"checkpoint.copy_to: {refusal.problem}", *refusal.details) from None
        threading.Thread(target=self._work, name="copier", daemon=True).start()
        self.wake()

    def _claim(self) -> None:
        if not self._is_claimed:
            claim_store(self.folder, self.url)
            self._is_claimed = True

    def wake(self) -> None:
        self._asked += 1
        self._woken.set()

    def _on_progress(self) -> None:
        self._progress_at = time.monotonic()

    def _round(self) -> None:
        self._claim()
        store, asked, newest = store_of(self.folder, self.url, self._on_progress), self._asked, 0
        for checkpoint in list_checkpoints(self.folder):
            self.copying = checkpoint.step
            if checkpoint.damage(contents=False) or (newest and self._asked != asked):
                continue
            if not newest:  # they have this step's metrics by now
                store.put_small_files(self.folder)
            store.put_checkpoint(checkpoint)
            newest = newest or checkpoint.step
        store.prune(newest, [each.step for each in list_checkpoints(self.folder)])
        if self.folder.status().state == "finished":
            store.put_result(self.folder)
            store.put_small_files(self.folder)

    def _work(self) -> None:
        while True:
            self._woken.wait(_RETRY_SECONDS if self._failures else None)
            self._woken.clear()
            asked = self._asked
            try:
                self._round()
            except Refusal as refusal:
                if not self._failures:
                    self.note(f"The copy has fallen behind, and will be tried again: {refusal.problem}")
                self._failures += 1
            else:
                if self._failures:
                    self.note(f"The copy in {self.url} has caught up.")
                self._done, self._failures = asked, 0
            finally:
                self.copying = None

    def finish(self, patience: float) -> None:
        """Waits while bytes move, and for `patience` seconds after the last."""
        self._on_progress()
        self.wake()
        most_failures = self._failures + _LAST_TRIES
        while (
            self._done != self._asked
            and self._failures < most_failures
            and time.monotonic() - self._progress_at < patience
        ):
            if self._failures:
                self._woken.set()
            time.sleep(0.2)
        if self._done == self._asked:
            self.note(f"The copy in {self.url} is whole.")
        else:
            self.note(f"The copy in {self.url} is behind. Keep {self.folder.path}: `launch resume` on it tries again.")
