"""The weights that a run reads and its checkpoints do not hold. They are known by content, so they may move."""

import hashlib
import json
from typing import Any

from launcher.errors import Refusal
from launcher.run.checkpoints import Manifest
from launcher.spec.schema import Spec

CONFIG = "config.json"
_SAVED_WITH = ("_name_or_path", "transformers_version")


def _fingerprint(spec: Spec, key: str) -> str:
    from launcher.models import hub

    if key == CONFIG:
        folder = hub.snapshot(spec.model.name or "", spec.model.revision, weights=False)
        config: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
        settings = {name: value for name, value in config.items() if name not in _SAVED_WITH}
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    marker = "adapter_config.json" if key == "model.adapter" else CONFIG
    return hub.weights_fingerprint(spec.get(key), spec.model.revision if key == "model.name" else None, marker)


def _named(spec: Spec) -> list[str]:
    return [key for key in ("model.name", "reference", "teacher", "model.adapter") if spec.get(key)]


def fingerprints(spec: Spec) -> dict[str, str]:
    return {key: _fingerprint(spec, key) for key in (*_named(spec), CONFIG)} if _named(spec) else {}


def _has_changed(spec: Spec, manifest: Manifest, key: str) -> bool:
    return key in manifest.frozen_fingerprints and manifest.frozen_fingerprints[key] != _fingerprint(spec, key)


def _has_whole_weights(spec: Spec) -> bool:
    """Those of a starting adapter may stay frozen, and are then read from it again."""
    from launcher.models.adapter_files import StartingAdapter

    return bool(StartingAdapter(spec).whole_weights)


def _has_frozen_weights(spec: Spec) -> bool:
    return spec.method != "full" or bool(spec.model.train_only)


def changes(spec: Spec, manifest: Manifest) -> list[str]:
    """What the rest of the run would read that is no longer as the checkpoint knew it."""
    is_own_reference = spec.needs_reference and not spec.frozen_model
    # The checkpoint replaces whatever was only a starting point.
    still_read = {"model.name": _has_frozen_weights(spec) or is_own_reference, "model.adapter": is_own_reference}
    if spec.model.adapter and not is_own_reference and _has_changed(spec, manifest, "model.adapter"):
        still_read["model.adapter"] = _has_whole_weights(spec)
    keys = [key for key in _named(spec) if still_read.get(key, True)]
    told = [f"the weights of {key} have changed" for key in keys if _has_changed(spec, manifest, key)]
    return [*told, f"the {CONFIG} of model.name has changed"] if _has_changed(spec, manifest, CONFIG) else told


def moved(old: Spec, new: Spec, manifest: Manifest) -> list[str]:
    """The keys that now name the same weights in another place."""
    keys = [key for key in _named(new) if key in manifest.frozen_fingerprints and new.get(key) != old.get(key)]
    same = [key for key in keys if not _has_changed(new, manifest, key)]
    return [*same, "model.revision"] if "model.name" in same else same


def check_base(spec: Spec, manifest: Manifest, is_named_anew: bool) -> None:
    """Before a checkpoint is put back into the model that it was trained from."""
    from launcher.models import hub

    try:
        hub.snapshot(spec.model.name or "", spec.model.revision, weights=True)
    except Refusal as refusal:
        raise Refusal(refusal.problem, "If the run's base model has moved, add model.name=ITS_NEW_PLACE.") from None
    if not _has_frozen_weights(spec):
        # The checkpoint replaces its language model, but not a tower that stayed frozen.
        if is_named_anew and _has_changed(spec, manifest, "model.name"):
            raise Refusal(f"{spec.model.name} does not hold the weights that this run began from.")
    elif _has_changed(spec, manifest, "model.name"):
        trained = "the chosen weights" if spec.method == "full" else "these adapters"
        raise Refusal(
            f"the weights of {spec.model.name} have changed since {trained} were trained on them.",
            "Name the earlier ones with model.name. If they were a run's result, export its earlier checkpoint.",
        )
