"""Finding a model's files: in a local folder, the hub's cache, or on the hub."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub import errors as hub_errors

from launcher.errors import Refusal, first_line

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
_LICENCES = ["LICEN[CS]E*", "NOTICE*", "USE_POLICY*"]
_READ_BY_LOADERS = ["*config.json", "tokenizer.json", "tokenizer.model", "chat_template.*"]
_SAMPLES = 64
_WEIGHTS = (r"(adapter_)?model([-.].*)?\.safetensors", r"pytorch_model(-.*)?\.bin")


def is_local(name: str) -> bool:
    return Path(name).is_absolute()


def local_folder(name: str) -> Path:
    """The folder itself, or the result inside it if it is a run folder."""
    folder = Path(name)
    if (folder / "plan.json").is_file():
        folder /= "model"
    if not folder.is_dir() and (folder.parent / "plan.json").is_file() and folder.name == "model":
        raise Refusal(
            f"the run {folder.parent} has not finished, so there is no model folder at {folder}.",
            "`launch resume` finishes it, and `launch export` writes a model from its last checkpoint.",
            *(f"Its result from before it went on is {earlier}." for earlier in folder.parent.glob("model-step-*")),
        )
    if not folder.is_dir():
        raise Refusal(f"there is no model folder at {folder}.", "Give a hub id, a model's folder, or a finished run.")
    return folder


def location(name: str) -> str:
    """What stock transformers and peft would load it by."""
    return str(local_folder(name)) if is_local(name) else name


def public_name(place: str) -> str:
    """What a file that may be published calls a model: its id on the hub, or its folder's name."""
    if cached := re.search(r"/models--([^/]+)--([^/]+)/snapshots/[0-9a-f]{40}$", place):
        return f"{cached[1]}/{cached[2]}"
    return Path(place).name if is_local(place) else place


def _refusal(name: str, revision: str | None, error: Exception) -> Refusal:
    local = "Or give a local folder in its place, as in model.name=/path/to/folder."
    causes = (error, error.__cause__)
    if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
        return Refusal(
            f"{name} is gated, and this account has no access.",
            f"Accept its licence at https://huggingface.co/{name}, then run `hf auth login` or export HF_TOKEN.",
            local,
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return Refusal(f"{name} has no revision {revision!r}.", "Check model.revision, or remove it.")
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        return Refusal(
            f"{name} is neither a folder nor a model that the hub shows to this account.",
            "Check the spelling. For a private model, run `hf auth login` or export HF_TOKEN.",
            local,
        )
    return Refusal(
        f"cannot get {name} from the hub, and it is not in the cache: {first_line(error)}",
        f"If it is gated, accept its licence at https://huggingface.co/{name} and run `hf auth login`.",
        "If this machine is offline, run `launch prepare` on one that is not and shares its cache.",
        local,
    )


def cached_file(name: str, revision: str | None, filename: str) -> Path | None:
    try:
        found = try_to_load_from_cache(name, filename, revision=revision)
    except hub_errors.HFValidationError:
        return None
    return Path(found) if isinstance(found, str) else None


def get_file(name: str, revision: str | None, filename: str) -> Path:
    """One file. On the hub, its folder's name is the commit."""
    if is_local(name):
        path = local_folder(name) / filename
        if not path.is_file():
            adapter = (path.parent / "adapter_config.json").is_file()
            raise Refusal(
                f"{path.parent} has no {filename}.", "It holds an adapter: give it as model.adapter." if adapter else ""
            )
        return path
    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except Exception as error:  # the hub client's errors share no base class with its HTTP library's
        raise _refusal(name, revision, error) from None


def read_entry(path: Path, name: str) -> Any:
    """From one of a model's JSON files."""
    try:
        return json.loads(path.read_bytes())[name]
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(f"cannot read {name} in {path}: {first_line(error)}", "Download or copy it again.") from None


def _has_weights(folder: Path) -> bool:
    """Whether every shard is there; a download may have been cut short."""
    for pattern in _WEIGHTS:
        names = [path.name for path in folder.iterdir() if re.fullmatch(pattern, path.name)]
        totals = [int(match[1]) for name in names if (match := re.search(r"-of-(\d+)", name))]
        if names and len(names) >= max(totals, default=1):
            return True
    return False


def snapshot(name: str, revision: str | None, *, weights: bool, marker: str = "config.json") -> Path:
    """A folder with the config and tokenizer, and the weights if asked. What is cached needs no network."""
    if is_local(name):
        folder = get_file(name, revision, marker).parent
    else:
        cached = cached_file(name, revision, marker)
        needs_tokenizer = cached and marker == "config.json" and not any(cached.parent.glob("tokenizer*"))
        if cached and not needs_tokenizer and (not weights or _has_weights(cached.parent)):
            return cached.parent
        try:
            patterns = _SMALL_FILES + (_weight_files(name, revision) if weights else [])
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
        except Exception as error:
            raise _refusal(name, revision, error) from None
    if weights and not _has_weights(folder):
        raise Refusal(f"{name} has no whole set of weights (model.safetensors, or all its shards).")
    return folder


def complete_snapshot(name: str, revision: str | None) -> Path:
    """With every small file that a result is to have. Other programs fill the cache only with what they read."""
    folder = snapshot(name, revision, weights=False)
    if is_local(name):
        return folder
    options: dict[str, Any] = {"revision": folder.name, "ignore_patterns": ["*/*"]}
    try:
        snapshot_download(name, allow_patterns=_SMALL_FILES + _LICENCES, **options)
    except Exception as error:
        try:  # the cache may know which files there are
            snapshot_download(name, allow_patterns=_READ_BY_LOADERS, local_files_only=True, **options)
        except Exception:
            raise _refusal(name, revision, error) from None
    return folder


def is_known_to_lack(name: str, revision: str | None, filename: str) -> bool:
    """Whether the repository itself has no such file. The cache remembers that answer, for when it is offline."""
    try:
        hf_hub_download(name, filename, revision=revision)
    except hub_errors.RemoteEntryNotFoundError:
        return True
    except Exception:  # the hub cannot be asked
        return try_to_load_from_cache(name, filename, revision=revision) is not None
    return False


def _weight_files(name: str, revision: str | None) -> list[str]:
    """Repositories often hold the same weights in several formats; one is enough."""
    files = [sibling.rfilename for sibling in HfApi().model_info(name, revision=revision).siblings or []]
    choices = ([file for file in files if re.fullmatch(pattern, file)] for pattern in _WEIGHTS)
    return next(filter(None, choices), [])


def weights_fingerprint(name: str, revision: str | None, marker: str = "config.json") -> str:
    """From a few samples of each weight file: enough to tell a retrained model from the one that was there."""
    digest = hashlib.sha256()
    for path in sorted(snapshot(name, revision, weights=True, marker=marker).iterdir()):
        if any(re.fullmatch(pattern, path.name) for pattern in _WEIGHTS):
            with path.open("rb") as file:
                for part in range(_SAMPLES):
                    file.seek(path.stat().st_size * part // _SAMPLES)
                    digest.update(file.read(2**14))
    return digest.hexdigest()
