"""Writing and reading checkpoints: one format for every strategy, on torch.distributed.checkpoint."""

import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from launcher.errors import RunError
from launcher.files import partial_path, publish_folder, sync
from launcher.results.outputs import Outputs
from launcher.results.weights import SavedTensors, persistent_buffers
from launcher.run import base_weights, checkpoints
from launcher.run.checkpoints import MANIFEST, Checkpoint, Counters, Manifest, checkpoint_path, file_check
from launcher.run.copying import Copier
from launcher.run.results import set_result_aside
from launcher.train.strategies.base import Strategy
from launcher.train.writer import BoundedWriter


class Checkpointer:
    """Saves, finds and restores one run's checkpoints. Every rank makes each call."""

    def __init__(
        self,
        strategy: Strategy,
        fingerprint: str,
        note: Callable[[str], None],
        outputs: Callable[[], Outputs | None] = lambda: None,
    ) -> None:
        """`outputs` runs the live model. A checkpoint keeps what it gives, for results to be held to."""
        self.strategy, self.fingerprint, self.note, self.outputs = strategy, fingerprint, note, outputs
        self.folder, self.group, self.plan = strategy.folder, strategy.group, strategy.plan
        self.copier: Copier | None = None
        """Rank 0's, where there is one."""
        self.frozen = base_weights.fingerprints(self.plan.spec)

    def _write(self, partial: Path, only_largest: bool) -> None:
        group = self.group
        if group.is_first:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        group.barrier()
        state = self.strategy.state() | (persistent_buffers(self.strategy.root.model) if group.is_first else {})
        try:
            with warnings.catch_warnings(action="ignore"):
                # Alone, it stays out of gloo's threads, as `Group.gather` does.
                dcp.save(state, storage_writer=BoundedWriter(partial, only_largest), no_dist=group.size == 1)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)  # on a full disk, the space is needed to report it
            raise

    def trial(self) -> None:
        """Each rank writes its largest file, which takes all the memory that a save does, and a part of the time."""
        partial = partial_path(checkpoint_path(self.folder, 0))
        self._write(partial, only_largest=True)
        self.group.barrier()
        if self.group.is_first:
            shutil.rmtree(partial)

    def save(self, counters: Counters, source_state: dict[str, Any]) -> None:
        """Into a hidden folder, which is renamed once every file is on disk. Only then do old ones go."""
        final, group, spec = checkpoint_path(self.folder, counters.step), self.group, self.plan.spec
        partial, outputs = partial_path(final), self.outputs()
        self._write(partial, only_largest=False)
        files = self._own_files(partial) + ([outputs.save(partial)] if outputs and group.is_first else [])
        checks = group.gather({path.name: file_check(path) for path in files})
        if group.is_first:
            manifest = Manifest(
                counters=counters,
                source_state=source_state,
                seed=spec.train.seed,
                precision=self.plan.precision,
                optimizer_layout=spec.train.chosen_optimizer.state_layout(self.plan.mesh),
                data_fingerprint=self.fingerprint,
                frozen_fingerprints=self.frozen,
                files={name: check for part in checks for name, check in part.items()},
            )
            (partial / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
            sync(self.folder.metrics_file)
            if earlier := set_result_aside(self.folder):
                self.note(f"The run has gone on from its earlier result, which is in {earlier} until it finishes.")
            publish_folder(partial, final)
            best = counters.best_step if spec.checkpoint.keep_best else None
            checkpoints.prune(self.folder, spec.checkpoint.keep, [best, self.copier.copying if self.copier else None])
            if self.copier:
                self.copier.wake()
        group.barrier()

    def _own_files(self, partial: Path) -> list[Path]:
        return [*partial.glob(f"__{self.group.rank}_*"), *([partial / ".metadata"] if self.group.is_first else [])]

    def find(self) -> Checkpoint | None:
        """The newest checkpoint whose every byte is as written. Damaged ones before it are reported and set aside."""
        group = self.group
        found, damaged = group.gather(checkpoints.list_checkpoints(self.folder))[0], []
        whole = None
        for checkpoint in found:
            damage = next(filter(None, group.gather(checkpoint.damage(group.rank, group.size))), None)
            if damage is None:
                whole = checkpoint
                break
            damaged.append((checkpoint, damage))
        if damaged and whole is None:
            raise RunError(
                f"no checkpoint is whole: {'; '.join(f'{each.path.name}: {damage}' for each, damage in damaged)}.",
                f"Restore one from a copy, or remove {self.folder.checkpoints} to train from step 1.",
            )
        if group.is_first:
            checkpoints.remove_unfinished(self.folder)
            for checkpoint, damage in damaged:
                self.note(
                    f"Checkpoint {checkpoint.path.name} is damaged: {damage}. "
                    f"It is now {checkpoints.set_aside(checkpoint).name}."
                )
        return whole

    def restore(self, path: Path, weights_only: bool = False) -> None:
        tensors = SavedTensors(path)
        saved = {name: tensors.shapes[f"weights.{name}"] for name in tensors.names("weights.")}
        if odd := sorted(
            name
            for name in saved.keys() | self.strategy.shapes.keys()
            if saved.get(name) != self.strategy.shapes.get(name)
        ):
            raise RunError(f"{path} is for another model: the two differ in {odd[0]}.")
        self.strategy.restore(tensors.fill, weights_only)
        tensors.fill(persistent_buffers(self.strategy.root.model))
