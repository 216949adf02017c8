"""Downloaded data sets read as `datasets` reads them, and files in any compression."""

import bz2
import json
import lzma

import datasets
import pytest
import zstandard

from support.commands import call, refused
from support.data_files import lines, save

CARD = """---
configs:
- config_name: short
  data_files: [{split: train, path: short/a-*}, {split: test, path: short/b-*}]
- config_name: long
  data_files: [{split: train, path: long/a-*}, {split: test, path: long/b-*}]
---
"""


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def repository(card=CARD, parts="ab"):
    save("set/README.md", card)
    for subset in ("short", "long"):
        for part in parts:
            save(f"set/{subset}/{part}-0.jsonl", lines([{"prompt": f"{part}{n}", "response": subset} for n in (1, 2)]))
    return "set"


def as_trained(rows):
    return [f"<s>{row['prompt']}\n⟦{row['response']}</s>⟧" for row in rows]


@pytest.mark.parametrize(("subset", "split"), [("short", "train"), ("long", "test"), ("long", "train[:1]+test")])
def test_subsets_and_splits_are_those_of_the_card(shown, subset, split):
    expected = as_trained(datasets.load_dataset(repository(), subset, split=split))
    assert shown("set", f"data.config={subset}", f"data.split={split}") == expected


def test_subsets_are_never_joined(shown, world):
    assert "has the subsets short, long" in refused("data", *world.basics, f"data.path={repository()}")
    repository(CARD.replace("name: long", "name: long\n  default: true"))
    assert "Read the subset long. data.config chooses short" in call("data", *world.basics, "data.path=set").out


def test_a_download_of_one_split_reads(shown):
    assert shown(repository(parts="a"), "data.config=long") == ["<s>a1\n⟦long</s>⟧", "<s>a2\n⟦long</s>⟧"]


def test_the_evaluation_has_its_own_subset_files_and_fields(shown):
    training = (repository(), "data.config=short", "eval.size=auto", "--eval")
    assert shown(*training, "eval.config=long", "eval.split=test")[0] == "<s>b1\n⟦long</s>⟧"
    assert shown(*training, "eval.files=long/b-*")[0] == "<s>b1\n⟦long</s>⟧"
    own = [f"eval.path={save('other.csv', 'x,y' + chr(10) + 'q,r')}", "eval.prompt_field=x", "eval.response_field=y"]
    assert shown(*training, "data.response_field=response", *own) == ["<s>q\n⟦r</s>⟧"]


@pytest.mark.parametrize("path", ["set", "set/plain/train-00000-of-00001.parquet"])
def test_parquet_files_keep_their_class_names_and_unlabelled_rows_are_no_class(world, path):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "aye"])})
    for split, labels in {"train": [1, 0, -1], "unsupervised": [-1, -1]}.items():
        rows = [{"text": f"{split} {number}", "label": label} for number, label in enumerate(labels)]
        save(file := f"set/plain/{split}-00000-of-00001.parquet", b"")
        datasets.Dataset.from_list(rows, features=features).to_parquet(file)
    arguments = ("data", *world.basics, f"data.path={path}", "objective=classify")
    assert [json.loads(line)["label"] for line in call(*arguments, "--json").out.splitlines()] == ["aye", "no"]
    assert "2 classes: no (1), aye (1)" in call(*arguments).out


@pytest.mark.parametrize(
    ("suffix", "pack"), [("zst", zstandard.compress), ("xz", lzma.compress), ("bz2", bz2.compress)]
)
def test_compressed_files_read_and_broken_ones_are_refused(shown, world, suffix, pack):
    packed = pack(b"prompt,response\nq,r\n") + pack(b"s,t\n")  # two frames, as parallel compressors write
    assert shown(save(f"rows.csv.{suffix}", packed)) == ["<s>q\n⟦r</s>⟧", "<s>s\n⟦t</s>⟧"]
    for broken in (packed[:-6], b"prompt,response\n"):
        assert "Is it damaged" in refused("data", *world.basics, f"data.path={save(f'bad.csv.{suffix}', broken)}")
