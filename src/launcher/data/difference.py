"""How the data of a resumed run differs from what it has trained on."""

from pathlib import Path

from launcher.data.media.items import NOUNS
from launcher.data.schema import DataFacts
from launcher.units import counted


def describe_difference(old: DataFacts, new: DataFacts) -> list[str]:
    told = ["a streamed source has other files, or a file has changed"] if old.streams != new.streams else []
    if (old.examples, old.tokens) != (new.examples, new.tokens):
        before, now = (f"{counted(each.examples, 'example')} of {counted(each.tokens, 'token')}" for each in (old, new))
        told.append(f"it was {before}, and is {now}")
    told += [f"it was read as {a}, and now as {b}" for a, b in zip(old.notes, new.notes, strict=False) if a != b]
    for folders in zip(old.train_caches, new.train_caches, strict=False):
        told += _in_tokens(*map(Path, folders))
    return told


def _in_tokens(old_folder: Path, new_folder: Path) -> list[str]:
    from launcher.data.cache import TokenCache, is_whole  # commands that only read a run start without a tokenizer

    if old_folder == new_folder or not (is_whole(old_folder) and is_whole(new_folder)):
        return []
    old, new, told = TokenCache(old_folder), TokenCache(new_folder), []
    if old.summary.targets != new.summary.targets:
        told.append(f"{old.summary.targets:,} tokens were trained, and now {new.summary.targets:,} are")
    for index in range(min(len(old), len(new))):
        pairs = list(zip(old[index].sequences, new[index].sequences, strict=False))
        files = (pair for a, b in pairs for pair in zip(a.media, b.media, strict=False))
        if other := next((now for before, now in files if now.digest != before.digest), None):
            file = other.place.file if other.place and not other.place.part else "which its row holds"
            told.append(f"example {index + 1:,} is the first with another {NOUNS[other.kind]}, {file}")
            break
        if any(a.ids.tobytes() != b.ids.tobytes() for a, b in pairs):
            told.append(f"example {index + 1:,} is the first with other tokens")
            break
        if any(a.loss_mask.tobytes() != b.loss_mask.tobytes() for a, b in pairs):
            told.append(f"example {index + 1:,} is the first that trains other tokens")
            break
    if old.summary.reading != new.summary.reading:
        told.append("the run began under a release that read data by other rules")
    return told
