"""Data sets that the `datasets` library reads: on the hub, downloaded from it, or written by `save_to_disk`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.compat.datasets import fingerprint_of
from launcher.data.readers.data_files import kind_of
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

    kinds = {name: getattr(kind, "feature", kind) for name, kind in features.items()}  # a list's items' too
    return {name: kind.names for name, kind in kinds.items() if isinstance(kind, datasets.ClassLabel)}


def parquet_class_names(file: Path) -> dict[str, Sequence[str]]:
    """`datasets` saves them in the schema of each file that it writes."""
    from pyarrow.parquet import read_schema

    schema = read_schema(file)
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    import datasets

    return class_names(datasets.Features.from_arrow_schema(schema))


def is_dataset(name: str) -> bool:
    """Whether `datasets` says which files it has."""
    path = Path(name)
    is_hub_id = not path.is_absolute() and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) and kind_of(path) is None
    return bool(is_hub_id) or is_saved_dataset(path) or is_hub_folder(path)


@contextmanager
def _loading(name: str, subsets: dict[str, Any]) -> Iterator[None]:
    try:
        yield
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


def dataset_files(name: str, source: Source) -> tuple[dict[str, int], str | None]:
    """The path or address of each of a split's files with its bytes, and on the hub the commit. None is read."""
    import datasets
    from huggingface_hub import HfApi

    subsets, split, is_local = _subsets(Path(name)), source.split or "train", Path(name).is_absolute()
    config = source.config or (None if source.files else _default_subset(name, subsets))
    with _loading(name, subsets):
        if is_saved_dataset(Path(name)):
            files = [each["filename"] for each in _load_saved(name, source).cache_files]
        else:
            about = None if is_local else HfApi().dataset_info(name, revision=source.revision, files_metadata=True)
            named = _named_files(name, source, config, subsets)
            builder = datasets.load_dataset_builder(name, config, data_files=named, revision=about and about.sha)
            if split not in (of_splits := builder.config.data_files):
                raise ValueError(f"it has the splits {', '.join(of_splits)}, and no {split!r}")
            files = list(of_splits[split])
            if about:
                sizes = {each.rfilename: each.size or 0 for each in about.siblings or ()}
                return {file: sizes[file.partition(f"@{about.sha}/")[2]] for file in files}, about.sha
        return {file: Path(file).stat().st_size for file in files}, None


def open_dataset(name: str, source: Source) -> OpenedSource:
    subsets = _subsets(Path(name))
    config = source.config or (None if source.files else _default_subset(name, subsets))
    with _loading(name, subsets):
        dataset = _load_saved(name, source) if is_saved_dataset(Path(name)) else _load(name, source, config, subsets)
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


def _named_files(name: str, source: Source, config: str | None, subsets: dict[str, Any]) -> dict[str, list[str]] | None:
    """By their split, where they are not all of a subset's."""
    if source.files:
        return {re.split(r"[\[+]", source.split or "train")[0]: list(source.files)}
    return _splits_at_hand(Path(name), subsets[config]) if config in subsets else None


def _load(name: str, source: Source, config: str | None, subsets: dict[str, Any]) -> Any:
    import datasets

    split, files = source.split or "train", _named_files(name, source, config, subsets)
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
