"""Data sets that the `datasets` library reads: on the hub, downloaded from it, or written by `save_to_disk`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.compat.datasets import fingerprint_of
from launcher.data.readers.tables import arrow_places
from launcher.data.rows import OpenedSource, Row
from launcher.errors import Refusal
from launcher.files import matching
from launcher.spec.schema import Source
from launcher.units import listed

_CARD_KEYS = {"configs", "dataset_info", "task_categories", "size_categories", "pretty_name"}
_SHARD = re.compile(r".+-\d{5}-of-\d{5}.*\.(parquet|arrow)")


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def is_hub_folder(folder: Path) -> bool:
    """Whether it is a data set's repository: by its card, by how it was downloaded, or by its shards' names."""
    if not folder.is_dir():
        return False
    was_downloaded = (folder / ".cache/huggingface").is_dir() or folder.parent.parent.name.startswith("datasets--")
    has_card = bool(_card(folder).keys() & _CARD_KEYS)
    return was_downloaded or has_card or any(_SHARD.fullmatch(file.name) for file in folder.rglob("*-of-*"))


def class_names(features: Any) -> dict[str, Sequence[str]]:
    import datasets

    return {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}


def parquet_class_names(file: Path) -> dict[str, Sequence[str]]:
    """`datasets` saves them in the schema of each file that it writes."""
    from pyarrow.parquet import read_schema

    schema = read_schema(file)
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    import datasets

    return class_names(datasets.Features.from_arrow_schema(schema))


def open_dataset(name: str, source: Source) -> OpenedSource:
    subsets = _subsets(Path(name))
    config = source.config or (None if source.files else _default_subset(name, subsets))
    try:
        dataset = _load_saved(name, source) if is_saved_dataset(Path(name)) else _load(name, source, config, subsets)
    except Exception as error:  # datasets raises many unrelated types for a wrong name, split or network
        said = " ".join(str(error.__cause__ or error).split("\n")[:2])[:400]
        if Path(name).is_absolute():
            fixes = ["Check data.config and data.split, or name its files with data.files."]
        else:
            fixes = [
                "For a local file, check its path. For a hub data set, check data.config and data.split; if it is",
                "gated or private, ask for access on its page and run `hf auth login`. Offline, run `launch prepare`.",
            ]
        raise Refusal(
            f"cannot load the data set {name}: {said}", f"Its subsets are {listed(subsets)}." if subsets else "", *fixes
        ) from None
    others = [each for each in subsets if each != dataset.config_name]
    is_unasked = others and not source.config and not source.files
    return OpenedSource(
        fingerprint_of(dataset),
        lambda _: _rows(dataset, name, is_whole=bool(re.fullmatch(r"[\w.]*", source.split or ""))),
        (f"Read the subset {dataset.config_name}. data.config chooses {listed(others)}.",) if is_unasked else (),
        class_names(dataset.features),
    )


def _media_features(feature: Any) -> Iterator[Any]:
    import datasets

    if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
        yield feature
    inner = feature.values() if isinstance(feature, dict) else feature if isinstance(feature, list) else []
    for each in [*inner, *filter(None, [getattr(feature, "feature", None)])]:
        yield from _media_features(each)


def _rows(dataset: Any, name: str, is_whole: bool) -> Iterator[Row]:
    """Images and recordings come as their files' bytes or paths. `is_whole` is false for a slice of a split."""
    media = list(_media_features(dataset.info.features))
    for feature in media:
        feature.decode = False
    places = arrow_places([each["filename"] for each in dataset.cache_files] if media and is_whole else [])
    for number, record in enumerate(dataset, 1):
        yield Row(record, name, number, "row", typed=True, in_table=next(places, None))


def _card(folder: Path) -> dict[str, Any]:
    """The YAML at the top of the README."""
    import yaml
    from huggingface_hub import metadata_load

    if not (folder / "README.md").is_file():
        return {}
    try:
        return metadata_load(folder / "README.md") or {}
    except (ValueError, yaml.YAMLError):  # a README of some other kind
        return {}


def _subsets(folder: Path) -> dict[str, Any]:
    """Each one's entry in the card."""
    configs = _card(folder).get("configs")
    entries = [each for each in configs if isinstance(each, dict)] if isinstance(configs, list) else []
    return {str(entry.get("config_name")): entry for entry in entries}


def _default_subset(name: str, subsets: dict[str, Any]) -> str | None:
    defaults = [each for each, entry in subsets.items() if entry.get("default") or each == "default"]
    if len(subsets) > 1 and not defaults:
        raise Refusal(f"{name} has the subsets {listed(subsets, most=20)}.", "Choose one with data.config.")
    return next(iter(defaults or subsets), None)


def _splits_at_hand(folder: Path, subset: dict[str, Any]) -> dict[str, list[str]] | None:
    """The patterns of the splits that were downloaded, or None if all were. `datasets` would refuse the subset."""
    declared = [each for each in subset.get("data_files") or () if isinstance(each, dict)]
    patterns = {each["split"]: [each["path"]] if isinstance(each["path"], str) else each["path"] for each in declared}
    at_hand = {
        split: some for split, some in patterns.items() if any(next(matching(str(folder / p)), None) for p in some)
    }
    return at_hand if at_hand and len(at_hand) < len(patterns) else None


def _load(name: str, source: Source, config: str | None, subsets: dict[str, Any]) -> Any:
    import datasets

    split = source.split or "train"
    files: dict[str, list[str]] | None = None
    if source.files:
        files = {re.split(r"[\[+]", split)[0]: list(source.files)}
    elif config in subsets:
        files = _splits_at_hand(Path(name), subsets[config])
    # The card's counts of rows are those of the whole data set.
    checks = "no_checks" if files else None
    return datasets.load_dataset(
        name, config, split=split, data_files=files, revision=source.revision, verification_mode=checks
    )


def _load_saved(name: str, source: Source) -> Any:
    import datasets

    split, dataset = source.split or "train", datasets.load_from_disk(name)
    if not isinstance(dataset, datasets.DatasetDict):
        if split != "train":
            raise ValueError(f"it is a single table, with no split {split!r}")
        return dataset
    if split not in dataset:
        raise ValueError(f"it has the splits {', '.join(dataset)}, and no {split!r}")
    return dataset[split]
