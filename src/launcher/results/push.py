"""Uploading an export to the hub. The token stays with huggingface_hub."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import Refusal, first_line
from launcher.redact import redact
from launcher.units import listed

# What some loader would take for a part of the model in the same folder.
_OF_A_MODEL = re.compile(
    r"[^/]+\.(safetensors|bin|pt|pth|gguf|onnx|h5|msgpack)(\.index\.json)?|[^/]+\.(model|model\.v\d+|tiktoken|jinja)"
    r"|([^/]*config|config_changes|tokenizer|special_tokens_map|added_tokens|chat_template|tekken|vocab|params)\.json"
    r"|(vocab|merges)\.txt|additional_chat_templates/.*"
)
_BESIDE_A_MODEL = re.compile(r"README\.md|(LICEN[CS]E|NOTICE|USE_POLICY)[^/]*")
_CODE = re.compile(r"(configuration|modeling|tokenization|(image_|video_)?processing)_[^/]+\.py")


@contextmanager
def _asking_the_hub(doing: str, *advice: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # huggingface_hub raises its own types, and those of its HTTP library
        raise Refusal(
            f"the hub would not {doing}: {redact(first_line(error))}",
            "Check the name and the network, and log in with a token that may write: hf auth login",
            *advice,
        ) from None


def is_model_file(name: str) -> bool:
    """A local base's folder may hold anything else, such as its owner's data."""
    return any(pattern.fullmatch(name) for pattern in (_OF_A_MODEL, _BESIDE_A_MODEL, _CODE))


@dataclass(frozen=True)
class Repository:
    """A hub repository that `open_repository` has found fit to push to."""

    name: str
    run_id: str
    commit: str | None
    """What it was at when it was looked over. An upload fails if someone has changed it since."""
    model_files: list[str]

    def push(self, folder: Path, files: Sequence[str], step: int) -> None:
        """In one commit, which also removes what is left of an earlier model, since loaders would apply it."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        with _asking_the_hub("take the files", "Nothing there has changed. To try again, run the same command."):
            HfApi().create_commit(
                self.name,
                [
                    *(CommitOperationDelete(name) for name in self.model_files if name not in files),
                    *(CommitOperationAdd(name, folder / name) for name in files),
                ],
                commit_message=f"Upload step {step} of run {self.run_id}",
                parent_commit=self.commit,
            )


def open_repository(name: str, run_id: str, public: bool, replace: bool) -> Repository:
    """It comes before the export, so that a refusal wastes nothing."""
    from huggingface_hub import HfApi

    with _asking_the_hub(f"create {name}"):
        full_name = str(HfApi().create_repo(name, private=not public, exist_ok=True).repo_id)
        info = HfApi().repo_info(full_name)
        files = HfApi().list_repo_files(full_name)
        in_the_way = sorted(each for each in files if _OF_A_MODEL.fullmatch(each) or each == "README.md")
        last = HfApi().list_repo_commits(full_name)[0].title if in_the_way else ""
    if not info.private and not public:
        raise Refusal(f"{full_name} exists and is public.", "Add --public to upload there all the same.")
    if info.private and public:
        raise Refusal(f"{full_name} exists and is private.", "Leave out --public, or change that in its settings.")
    if in_the_way and not replace and not last.endswith(f" of run {run_id}"):
        raise Refusal(
            f"{full_name} has {listed(in_the_way)}, and its last change was not this run's.",
            "Choose another name, or add --replace to remove that model and its card.",
        )
    return Repository(full_name, run_id, info.sha, in_the_way)
