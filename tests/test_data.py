"""From files as people save them to tokens, through `launch data`."""

import csv
import gzip
import io
import json
from pathlib import Path

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.data.readers import json_rows, sources
from launcher.data.rows import LARGEST_ROW

from support.commands import call, refused
from support.data_files import lines, save

PAIRS = [("What is NA?", "NA"), ("Agent, please", "007"), ('Say "café"; twice', "café\ncafé"), ("Nothing?", "None")]

TRAINED = [f"<s>{prompt}\n⟦{response}</s>⟧" for prompt, response in PAIRS]

ROWS = [{"question": prompt, "answer": response} for prompt, response in PAIRS]


def table(header=("question", "answer"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


SAVED = {
    "clean.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.csv": table(delimiter="\t").encode("utf-16"),
    "utf16_no_mark.csv": table().encode("utf-16-le"),
    "windows.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "old_mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "header_case.csv": table((" Question ", "ANSWER")),
    "title.csv": "My data, 2026\n,\n\n" + table() + ",\n\n",
    "extra_columns.csv": table(
        ("", "answer", "id", "question", ""), [(n, a, n, q, "") for n, (q, a) in enumerate(PAIRS)]
    ),
    "all_quoted.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "header_again.csv": table(rows=PAIRS[:2]) + "\ufeff" + table(rows=PAIRS[2:]),
    "tabs.tsv": table(delimiter="\t"),
    "UPPER.CSV.GZ": gzip.compress(table().encode()),
    "clean.jsonl": lines(ROWS),
    "windows.jsonl": ("\n" + lines(ROWS).replace("\n", "\r\n\r\n")).encode("utf-16"),
    "no_last_newline.jsonl": lines(ROWS).rstrip(),
    "key_case.jsonl": lines(ROWS[:2]) + lines(ROWS[2:]).replace('"question"', '"Question "'),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": lines(ROWS),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS, "count": 4, "authors": []}, indent=1),
    "indented.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "joined.jsonl": lines(ROWS[:2]) + "\x1a\ufeff" + lines(ROWS[2:]).replace("\n", ",\n"),
    "last_comma.json": "[\n" + lines(ROWS).replace("\n", ",\n") + "]",
    "from_pandas.json": json.dumps([*ROWS[:2], *(row | {"score": float("nan")} for row in ROWS[2:])], indent=1),
    "zipped.jsonl.gz": gzip.compress(lines(ROWS).encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_tokens(name, shown):
    assert shown(save(name, SAVED[name])) == TRAINED


@pytest.mark.parametrize("name", [name for name in SAVED if ".json" in name])
def test_large_json_files_are_read_as_small_ones_are(name, shown, monkeypatch):
    monkeypatch.setattr(json_rows, "_READ_WHOLE", 3)
    assert shown(save(name, SAVED[name])) == TRAINED


def test_parquet_saved_data_sets_folders_and_globs(shown):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("rows.parquet")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk("saved")
    (
        save("parts/a.jsonl", lines(ROWS[:1])),
        save("parts/more/b.csv", table(rows=PAIRS[1:])),
        save("parts/README.md", "About"),
    )
    save("splits/train-1.jsonl", lines(ROWS)), save("splits/test.jsonl", lines(ROWS[:1]))
    for path in ("rows.parquet", "saved", "parts", "splits", "splits/tr*.jsonl"):
        assert shown(path) == TRAINED
    assert shown("saved", "data.split=test") == shown("splits", "data.split=test") == TRAINED[:1]
    assert shown("rows.parquet", "data.split=train[25%:-1]") == TRAINED[1:3]
    assert shown("splits", "eval.split=test", "eval.size=auto", "--eval") == TRAINED[:1]


def test_hub_ids_go_to_datasets_with_config_and_split(shown, monkeypatch):
    asked = []
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda *args, split, **_: asked.append((*args, split)) or datasets.Dataset.from_list(ROWS),
    )
    assert shown("org/name", "data.config=main", "data.split=train[:20%]", "data.limit=3") == TRAINED[:3]
    assert asked == [("org/name", "main", "train[:20%]")]


def test_fields_that_change_type_stay_as_typed_and_blanks_are_counted(shown, world):
    answers = ['"a"', "1.50", "7", "true", "null", '" "', "NaN"]
    path = save("types.jsonl", "".join(f'{{"prompt": "q", "response": {answer}}}\n' for answer in answers))
    assert shown(path) == [f"<s>q\n⟦{answer}</s>⟧" for answer in ("a", "1.50", "7", "true")]
    assert (
        "7 rows of prompt/response (prompt, response), 3 dropped (blank response)"
        in call("data", *world.basics, f"data.path={path}").out
    )


BROKEN = {
    "ragged.csv": (table() + "a,b,c\n", "line 7: this row has 3 cells"),
    "open_quote.csv": (table(rows=PAIRS[:1]) + '"a,b\nc,d\n', "line 3: a quote in this row"),
    "twice.csv": ("question,answer,answer\na,b,c\n", "two columns are named 'answer'"),
    "unknown.csv": ("foo,bar\na,b\n", "'foo', 'bar' make no known format"),
    "ambiguous.csv": ("question,answer,response\na,b,c\n", "could be meant"),
    "mixed.csv": ("question,answer\né,a\n".encode() + "é,b\n".encode("cp1252"), "line 3: the file is not all UTF-8"),
    "cut.jsonl": (lines(ROWS)[:-9], "line 4: not valid JSON"),
    "bad_row.jsonl": (lines(ROWS[:1]) + "{'a': 1}\n" + lines(ROWS), "line 2: not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "ends before the list is closed"),
    "lacks_field.jsonl": (lines(ROWS) + '{"question": "a"}', "line 5: this row has no field 'answer'"),
    "key_twice.jsonl": ('{"question": "a", "answer": "b", "answer": "c"}', "'answer' appears twice"),
    "two_lists.json": (json.dumps({"train": ROWS, "test": ROWS}), "a second list, 'test'"),
    "nested.jsonl": ('{"question": "a", "answer": {"b": 1}}', "'answer' must be text"),
    "surrogate.jsonl": ('{"question": "a", "answer": "\\ud83d"}', "half of a UTF-16 character"),
    "role.jsonl": ('{"messages": [{"role": "clerk", "content": "a"}]}', "data.roles=clerk:user"),
    "empty.jsonl": ("", "holds no rows"),
    "blank.csv": ("question,answer\na,\n", "1 with blank response"),
    "huge.jsonl": ('{"text": "' + "a" * (LARGEST_ROW + 1) + '"}', "line 1: this row is over"),
    "huge.csv": ("text\n" + "a" * (LARGEST_ROW + 1), "line 2: this row is over"),
    "not.jsonl.gz": ("plain", "cannot read"),
    "not.parquet": ("plain", "cannot read"),
    "sheet.xlsx": ("PK", "not a kind of file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_or_ambiguous_files_are_refused_with_line_and_cause(name, world):
    message = refused("data", *world.basics, f"data.path={save(name, BROKEN[name][0])}")
    assert name in message
    assert BROKEN[name][1] in message


@settings(max_examples=60)
@given(
    st.sampled_from(["clean.csv", "clean.jsonl", "wrapped.json"]),
    st.integers(0, 300),
    st.integers(0, 40),
    st.sampled_from([b"", b'"', b"\0", b"\xff", b"[", b"{", b"\n"]),
)
def test_mangled_files_are_read_or_refused(world, name, at, cut, put):
    content = SAVED[name].encode()
    assert call(
        "data", *world.basics, f"data.path={save(name, content[:at] + put + content[at + cut :])}", expect=None
    ).code in (0, 2)


def test_text_is_split_into_windows_that_train_each_token_once(shown, monkeypatch):
    expected = ["<s>⟦abcd⟧", "d⟦e\nfg⟧", "g⟦h\nij⟧", "j⟦</s>⟧"]
    assert shown(save("book.txt", "abcde\r\nfgh\r\nij", "utf-8-sig"), "data.max_length=5") == expected
    monkeypatch.setattr(sources, "_TEXT_PIECE", 3)
    assert shown(save("pieces.txt", "abcde\nfgh\nij"), "data.max_length=5") == expected
    assert shown(save("rows.jsonl", '{"text": "<s>ab</s>"}\n"c"')) == ["<s>⟦ab</s>⟧", "<s>⟦c</s>⟧"]


def test_truncation_is_counted_and_never_leaves_an_example_without_targets(shown, world):
    path = save("long.jsonl", lines([{"prompt": "a", "response": "bcdefgh"}, {"prompt": "abcdefgh", "response": "b"}]))
    assert shown(path, "data.max_length=6", "data.too_long=cut") == ["<s>a\n⟦bcd⟧"]
    summary = call("data", *world.basics, f"data.path={path}", "data.max_length=6", "data.too_long=cut").out
    assert "1 dropped (no response within data.max_length), 1 cut at 6 tokens" in summary
    assert "<s>a\n⟦bcd⟧" in summary


def test_sources_and_held_out_examples(shown):
    both = (
        f"data.sources=[{{path: {save('a.jsonl', lines(ROWS))}}}, "
        f"{{path: {save('b.csv', 'x,y' + chr(10) + 'p,r')}, prompt_field: x, response_field: y}}]"
    )
    assert shown(None, both) == [*TRAINED, "<s>p\n⟦r</s>⟧"]
    kept, held_out = shown("a.jsonl", "eval.size=0.25"), shown("a.jsonl", "eval.size=0.25", "--eval")
    assert (len(held_out), sorted(kept + held_out)) == (1, sorted(TRAINED))


def test_cache_is_keyed_by_content_and_settings(shown):
    def caches():
        return len([path for path in Path("cache/tokens").iterdir() if path.is_dir()])

    shown(save("a.jsonl", lines(ROWS))), shown(save("b.jsonl", lines(ROWS)))
    assert caches() == 1
    assert shown(save("a.jsonl", lines(ROWS[:1]))) == TRAINED[:1]
    shown("a.jsonl", "data.max_length=99"), shown("a.jsonl", "model.eos_token=<pad>")
    assert caches() == 4


def test_a_folders_test_file_is_never_trained_on(shown):
    save("folder/data.jsonl", lines(ROWS[:3])), save("folder/test.jsonl", lines(ROWS[3:]))
    assert shown("folder") == TRAINED[:3]


@pytest.mark.parametrize(
    ("encoding", "named", "prompt", "response"),
    [
        ("cp1250", "cp1250", "Kde je nádraží?", "Příliš žluťoučký kůň běží přes řeku."),
        ("cp1254", "cp1254", "İstasyon nerede?", "Şu köşeyi dönünce sağda, ışıkların yanında."),
        ("cp1251", "cp1251", "привет", "да"),
        ("gbk", "gb18030", "车站在哪里？", "往前走，在银行的旁边。"),
    ],
)
def test_code_pages_are_read_and_named(encoding, named, prompt, response, shown, world):
    path = save("rows.csv", table(rows=[(prompt, response)]), encoding)
    assert shown(path) == [f"<s>{prompt}\n⟦{response}</s>⟧"]
    assert f"Read rows.csv as {named}, which is a guess" in call("data", *world.basics, f"data.path={path}").out


def test_data_encoding_overrules_the_guess(shown, world):
    path = save("rows.csv", table(rows=[("Größe", "Maß")]), "cp850")
    assert shown(path, "data.encoding=cp850") == ["<s>Größe\n⟦Maß</s>⟧"]
    arguments = ("data", *world.basics, f"data.path={path}")
    assert "Read rows.csv as cp850." in call(*arguments, "data.encoding=cp850").out
    assert "line 2: the file is not all UTF-8" in refused(*arguments, "data.encoding=utf-8")
    assert "data.encoding" in refused(*arguments, "data.encoding=base64")
    assert "Read " not in call("data", *world.basics, f"data.path={save('plain.csv', table(rows=PAIRS[:2]))}").out


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_far_into_a_file(encoding, shown):
    rows = [("Where is the station?", "It is behind the bank.")] * 9000 + [("What is for dessert?", "Crème brûlée.")]
    path = save("late.csv", table(rows=rows), encoding)
    assert shown(path, "data.split=train[-1:]") == ["<s>What is for dessert?\n⟦Crème brûlée.</s>⟧"]


def test_a_log_with_control_characters_is_text(shown):
    assert shown(save("log.txt", "\x1b[1m~{é~}\x1b(B\x01")) == ["<s>⟦\x1b[1m~{é~}\x1b(B\x01</s>⟧"]


@pytest.mark.parametrize("read_whole", [3, 10**6])
def test_an_array_keeps_its_numbers_and_refuses_its_faults_at_any_size(read_whole, shown, world, monkeypatch):
    monkeypatch.setattr(json_rows, "_READ_WHOLE", read_whole)
    row = '[\n{"prompt": "q", "response": 1.50},\n{"prompt": "q", %s}\n]'
    assert shown(save("a.json", row % '"response": 7')) == ["<s>q\n⟦1.50</s>⟧", "<s>q\n⟦7</s>⟧"]
    for fault, told in (('"prompt": 1', "appears twice"), ('"response": "\\ud83d"', "row 2: "), ("x", "line 3: not")):
        assert told in refused("data", *world.basics, f"data.path={save('b.json', row % fault)}")


@pytest.mark.parametrize("piece", [4, 1000])
def test_a_slice_of_a_text_file_is_of_its_lines(piece, shown, monkeypatch):
    monkeypatch.setattr(sources, "_TEXT_PIECE", piece)
    path = save("book.txt", "".join(f"l{number}\n" for number in range(10)))
    assert shown(path, "data.split=train[:20%]") == ["<s>⟦l0\nl1\n</s>⟧"]
    assert shown(path, "data.split=train[70%:]") == ["<s>⟦l7\nl8\nl9\n</s>⟧"]


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        (["soil_test_kits.txt", "dev_ops.txt", "license_plates.txt"], ["test.txt", "qa_test_2.txt", "LICENSE.txt"]),
        (["train_prefs-00000-of-00001.txt"], ["test_prefs-00000-of-00001.txt"]),
        (["a/one.txt"], ["validation/one.txt", "test_data.txt", "sheet.xlsx"]),
    ],
)
def test_a_folder_names_each_file_that_it_leaves_out(read, left_out, shown, world):
    for name in (*read, *left_out):
        save(f"folder/{name}", name)
    assert shown("folder") == [f"<s>⟦{name}</s>⟧" for name in sorted(read)]
    told = [line for line in call("data", *world.basics, "data.path=folder").out.splitlines() if "Left out" in line]
    assert sorted(name for line in told for name in line.partition(": ")[2][:-1].split(", ")) == sorted(left_out)


def test_rows_that_are_too_long_are_cut_dropped_or_refused_with_the_length_that_keeps_them(shown, world):
    path = save("long.jsonl", lines([{"prompt": "a", "response": "b"}, {"prompt": "a", "response": "bcdefgh"}]))
    arguments = ("data", *world.basics, f"data.path={path}")
    told = call(*arguments, "data.max_length=6", "data.too_long=cut").out
    assert "1 of 2 rows pass 6 tokens, so 1 of 2 responses lose" in told
    assert "data.max_length=11 keeps every row whole" in told
    assert "Too long" not in call(*arguments, "data.max_length=11", "data.too_long=refuse").out
    assert shown(path, "data.max_length=10", "data.too_long=drop") == ["<s>a\n⟦b</s>⟧"]
    assert "line 2: this row has 11 tokens" in refused(*arguments, "data.max_length=10", "data.too_long=refuse")
