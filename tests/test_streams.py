"""`data.stream`: the order, resuming, bad rows, mixing and the hub."""

import gzip
import json
import os
from collections import Counter
from itertools import islice
from pathlib import Path
from unittest import mock

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.data.stream import listing
from launcher.data.stream.blocks import shuffled
from launcher.data.stream.mixing import KeptApart, Mixer
from launcher.data.stream.shards import Shard
from launcher.errors import Refusal
from launcher.spec.compose import compose

from support import data_hub
from support.commands import call, curve, launch, metrics, read_json, refused, write_only
from support.models import on, train_all

SMALL = ["data.stream=true", "data.shuffle_buffer_kib=2", "train.steps=1000", "train.global_batch_size=10"]
TEXTS = [f"row {at} café" + " x" * (at % 7) for at in range(300)]
TOKENIZER = tiny.tokenizer()


def lines(texts):
    return "".join(json.dumps({"text": each}, ensure_ascii=False) + "\n" for each in texts)


def save(kind):
    """The rows of `TEXTS` in three shards."""
    Path("shards").mkdir()
    for number, texts in enumerate((TEXTS[:50], TEXTS[50:51], TEXTS[51:])):
        name, table = f"shards/{number}", Dataset.from_dict({"text": texts})
        if kind == "parquet":
            table.to_parquet(f"{name}.parquet", batch_size=16)
        elif kind == "csv":
            table.to_csv(f"{name}.csv")
        elif kind == "array":
            Path(f"{name}.json").write_text(json.dumps([{"text": each} for each in texts], indent=1))
        elif kind == "gzip":
            Path(f"{name}.json.gz").write_bytes(gzip.compress(lines(texts).encode()))
        elif kind != "saved":
            Path(f"{name}.jsonl").write_text(lines(texts), encoding=kind, newline="\r\n" if kind != "utf-8" else "\n")
    if kind == "saved":
        Dataset.from_dict({"text": TEXTS}).save_to_disk("shards", num_shards=3)
    return "data.path=shards"


def steps_of(world, *overrides, state=()):
    return Mixer(compose([*world.basics, *SMALL, *overrides]), KeptApart(), state).steps()


def texts_in(steps):
    examples = (example for step in steps for example in step.examples)
    return [TOKENIZER.decode(each.sequences[0].ids, skip_special_tokens=True) for each in examples]


@pytest.mark.parametrize("kind", ["utf-8", "utf-8-sig", "utf-16", "gzip", "parquet", "csv", "array", "saved"])
def test_each_epoch_has_each_row_once_and_any_state_goes_on_the_same(kind, world):
    steps = list(islice(steps_of(world, data := save(kind)), 60))
    first, second = texts_in(steps[:30]), texts_in(steps[30:])
    assert sorted(first) == sorted(second) == sorted(TEXTS) and TEXTS != first != second
    for at in (0, 13, 29, 41):
        state = json.loads(json.dumps(steps[at].state))
        assert texts_in(islice(steps_of(world, data, state=state), 8)) == texts_in(steps[at + 1 : at + 9])
    assert texts_in(islice(steps_of(world, data, "train.shuffle=false"), 30)) == TEXTS


def test_a_resume_reads_only_its_own_block_and_the_first_block_is_from_all_over(world):
    steps = list(islice(steps_of(world, data := save("utf-8")), 25))
    assert {TEXTS.index(each) // 100 for each in texts_in(steps[:3])} == {0, 1, 2}
    assert texts_in(islice(steps_of(world, data, "train.seed=1"), 3)) != texts_in(steps[:3])
    with mock.patch.object(Shard, "_decoded", autospec=True, side_effect=Shard._decoded) as decoded:
        next(steps_of(world, data, state=steps[-1].state))
    assert 0 < decoded.call_count < len(TEXTS) / 2


@settings(max_examples=30)
@given(count=st.integers(1, 300), seed=st.integers(0, 9))
def test_the_order_of_pieces_is_a_permutation(count, seed):
    assert sorted(shuffled(index, count, seed) for index in range(count)) == list(range(count))


def test_a_long_text_loses_no_character_and_ends_once(world):
    Path("book.txt").write_text(text := "".join(f"{each}\n" for each in TEXTS))
    steps = steps_of(world, "data.path=book.txt", "train.shuffle=false", "train.global_batch_size=1")
    found = []
    while tiny.EOS not in found:
        found += next(steps).examples[0].sequences[0].ids.tolist()
    assert TOKENIZER.decode(found, skip_special_tokens=True) == text


def test_bad_rows_are_skipped_and_counted_up_to_the_share(world):
    bad = [b'{"text": "cut\n', b'{"words": "a"}\n', b"17\n", b'{"text": "\xff"}\n', b'{"text": ""}\n']
    Path("rows.jsonl").write_bytes(lines(TEXTS[:200]).encode() + b"".join(bad) + lines(TEXTS[200:]).encode())
    job = ["data.path=rows.jsonl", "train.shuffle=false"]
    steps = list(islice(steps_of(world, *job, "data.max_bad_rows=0.05"), 30))
    assert texts_in(steps) == TEXTS and (steps[-1].metrics["bad_rows"], steps[-1].metrics["dropped_rows"]) == (4, 1)
    assert f"byte {len(lines(TEXTS[:200]).encode())}: not valid JSON" in str([step.notes for step in steps])
    with pytest.raises(Refusal, match=r"of the \d+ rows read of .* are bad, and data.max_bad_rows is 0.01"):
        list(islice(steps_of(world, *job), 30))


@pytest.mark.parametrize("by", ["examples", "tokens"])
@pytest.mark.parametrize("stream", ["true", "false"])
def test_weights_count_examples_or_tokens_and_the_plan_shows_the_mix(by, stream, world):
    Path("short.jsonl").write_text(lines(f"s{at:07}" for at in range(400)))
    Path("long.jsonl").write_text(lines(f"l{at:037}" for at in range(400)))
    job = ["~data.path", "data.sources=[{path: short.jsonl, weight: 1}, {path: long.jsonl, weight: 3}]"]
    job += [f"data.weigh_by={by}", "eval.size=0"]
    share = {"examples": "25.0% of the examples and 7.7% of the tokens", "tokens": "57.1% of the examples and 25.0% of"}
    assert f"short gives {share[by]}" in call("data", *world.basics, *SMALL, *job, f"data.stream={stream}").out
    if stream == "true":
        steps = list(islice(steps_of(world, *job), 70))
        counts = Counter(each[0] for each in texts_in(steps))
        assert counts["s"] == pytest.approx({"examples": 175, "tokens": 400}[by], abs=3)
        assert steps[-1].metrics["token_share/short"] == pytest.approx(
            {"examples": 1 / 13, "tokens": 0.25}[by], abs=0.01
        )


def test_auto_streams_what_is_large_and_can_be(world, monkeypatch):
    job = ["data", *world.basics, save("utf-8"), "train.steps=2"]
    assert "streamed" not in call(*job).out
    monkeypatch.setattr(listing, "_LARGE", 1000)
    assert "streamed from" in call(*job).out and "streamed" not in call(*job, "data.deduplicate=true").out
    assert "needs train.steps" in refused(*job[:-1], "data.stream=true")
    assert "data.split has a slice" in refused(*job, "data.stream=true", "data.split=train[:9]")


@pytest.fixture(scope="module")
def runs(once, world):
    def make(folder):
        for name, seed in (("a", 2), ("b", 3)):
            rows = [row | {"prompt": f"{name}{at}"} for at, row in enumerate(tiny.rows(40, seed))]
            tiny.write_jsonl(folder / f"{name}.jsonl", rows)
        sources = f"data.sources=[{{path: {folder}/a.jsonl, weight: 1}}, {{path: {folder}/b.jsonl, weight: 2}}]"
        job = [*world.basics, *SMALL, "~data.path", sources, "train.steps=12", "train.decay_steps=12", "eval.size=8"]
        first = [*world.arguments, "method=full", "data.stream=true", "train.steps=2", "train.decay_steps=6"]
        train_all(
            folder,
            {
                "whole": [*job, *on("single")],
                "moved": [*job, "train.steps=5", *on("fsdp")],
                "first": [*first, *on("single")],
            },
        )
        write_only("resume", folder / "moved", "train.steps=12", *on("single"))
        run_together([folder / "moved"])

    return once("streams", make)


@pytest.mark.slow
def test_a_stream_gives_plain_pytorchs_losses_and_one_curve_across_layouts(runs, world):
    expected = reference.fine_tune(world.model, world.rows)[1][:2]
    assert curve(runs / "first") == pytest.approx(curve(expected), abs=1e-4)
    assert curve(runs / "moved", "loss", "tokens") == pytest.approx(curve(runs / "whole", "loss", "tokens"), abs=1e-4)
    last = metrics(runs / "moved")[-1]
    assert last["epoch/b"] == 3 and min(last["eval_loss/a"], last["eval_loss/b"]) < last["eval_loss"]


@pytest.mark.slow
def test_a_stream_never_trains_its_held_out_rows_and_names_each_row_by_its_line(runs):
    call("eval", runs / "whole", "--rows", "rows.jsonl")
    found = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    held_out, trained = (
        {(Path(each["file"]).stem, each["row"]) for each in found if each["split"] == split}
        for split in ("eval", "train")
    )
    assert len(held_out) == 8 and not held_out & trained and {each["unit"] for each in found} == {"line"}
    assert held_out | trained == {(name, line) for name in "ab" for line in range(1, 41)}


@pytest.mark.slow
def test_a_changed_shard_stops_a_resume(runs):
    with mock.patch.object(listing.Listing, "fingerprint", return_value="other"):
        assert "a streamed source has other files" in refused("resume", runs / "whole", "train.steps=13")


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.sweep
def test_a_hub_that_fails_is_tried_again_and_then_the_run_saves_and_stops(world):
    Dataset.from_dict({"text": TEXTS[:150]}).to_parquet("0.parquet", batch_size=16)
    Dataset.from_dict({"text": TEXTS[150:]}).to_parquet("1.parquet", batch_size=16)
    job = [*world.basics, *SMALL, "train.steps=25", "train.shuffle=false", "eval.size=0", *on("single")]
    launch(*job, "data.path=*.parquet", "output_dir=local")
    with data_hub.serving({f"train-{at}.parquet": Path(f"{at}.parquet").read_bytes() for at in (0, 1)}) as hub:
        online = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_OFFLINE": "0",
            "HF_DATASETS_OFFLINE": "0",
            "HF_HOME": str(Path("home").absolute()),
        }
        hub.broken = lambda name: name == "train-1.parquet"
        job += [f"data.path={data_hub.NAME}", "hardware.hang_timeout=10s", "output_dir=run"]
        told = launch(*job, env=os.environ | online, expect=1).text
        assert "nothing could be read of" in told and "is saved, and `launch resume`" in told
        tries = hub.downloads.count("train-1.parquet")
        hub.broken = lambda name: hub.downloads.count("train-1.parquet") == tries + 1  # once more
        launch("resume", "run", env=os.environ | online)
    assert tries > 2 and read_json("run/plan.json")["spec"]["data"]["revision"] == data_hub.COMMIT
    assert curve(Path("run")) == pytest.approx(curve(Path("local")), abs=1e-6)
