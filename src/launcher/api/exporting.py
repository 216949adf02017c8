"""Writing a checkpoint as a whole model, and uploading it."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from launcher.api.display import Display
from launcher.errors import RunError, first_line
from launcher.files import filling_folder
from launcher.plan.schema import Plan
from launcher.results.card import write_card
from launcher.results.push import is_model_file, open_repository
from launcher.run.checkpoints import Checkpoint
from launcher.run.folder import RunFolder
from launcher.run.results import worse_than_untuned
from launcher.tasks import kind_of
from launcher.units import listed


@dataclass(frozen=True)
class Export:
    """One checkpoint of a run, to be written with these settings."""

    run: RunFolder
    plan: Plan
    checkpoint: Checkpoint
    dtype: str | None
    proof: bool
    display: Display

    @property
    def _usual_place(self) -> Path:
        return self.run.path / "exports" / self.checkpoint.path.name

    def _fill(self, target: Path) -> list[str]:
        """Returns the names of the files that it wrote."""
        try:
            with filling_folder(target, last="config.json") as partial:
                kind = kind_of(self.plan.spec)
                loading = kind.export(self.run, self.plan, self.checkpoint.path, partial, self.dtype, self.proof)
                write_card(self.run, self.plan, self.checkpoint, partial, loading)
                files = [str(file.relative_to(partial)) for file in sorted(partial.rglob("*")) if file.is_file()]
        except Exception as error:
            # safetensors and tokenizers report the system's errors in types of their own.
            if not isinstance(error, OSError) and "(os error" not in str(error):
                raise
            raise RunError(f"cannot write {target}: {first_line(error)}", "Choose another place with --out.") from None
        if self.plan.spec.method in ("qlora", "lora_int8"):
            self.display.say("The adapters were merged into the dequantised base, which is what they were trained on.")
        self.display.say(loading.proof)
        if warning := worse_than_untuned(self.run, self.checkpoint):
            self.display.warn(warning)
        return files

    def write(self, target: Path | None) -> Path:
        self._fill(target := target or self._usual_place)
        self.display.say(f"Wrote step {self.checkpoint.step} to {target}")
        return target

    def push(self, target: Path | None, name: str, public: bool, replace: bool) -> Path:
        """Always of an export that is made now. An earlier one may have been edited, or be in another dtype."""
        repository = open_repository(name, self.plan.run_id, public, replace)
        is_temporary = target is None and self._usual_place.exists()
        folder = target or self._usual_place
        if is_temporary:
            folder = Path(tempfile.mkdtemp(prefix=".upload-", dir=folder.parent))
        try:
            files = self._fill(folder)
            if not is_temporary:
                self.display.say(f"Wrote step {self.checkpoint.step} to {folder}")
            # All of a hub's folder has been published before.
            if (self.plan.spec.model.name or "").startswith("/") and (
                unknown := [each for each in files if not is_model_file(each)]
            ):
                files = [each for each in files if each not in unknown]
                self.display.warn(f"Not uploaded, as they only lay in the base's folder: {listed(unknown)}.")
            repository.push(folder, files, self.checkpoint.step)
        finally:
            if is_temporary:
                shutil.rmtree(folder, ignore_errors=True)
        self.display.say(f"Uploaded it to the {'public' if public else 'private'} repository {repository.name}")
        return target or self._usual_place
