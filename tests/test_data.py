"""From files as people save them to tokens, through `launch data`."""

import csv
import gzip
import io
import json
from itertools import pairwise
from pathlib import Path

import datasets
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.data import json_rows, sources
from launcher.data.rows import LARGEST_ROW

from support import tiny
from support.commands import call, refused, write_only

PAIRS = [("What is NA?", "NA"), ("Agent, please", "007"), ('Say "café"; twice', "café\ncafé"), ("Nothing?", "None")]
TRAINED = [f"<s>{prompt}\n⟦{response}</s>⟧" for prompt, response in PAIRS]
ROWS = [{"question": prompt, "answer": response} for prompt, response in PAIRS]
CHAT = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "See you")]
PLAIN_CHAT = "<s>System:\nBe brief.\nUser:\nHi\nAssistant:\n⟦Hello</s>⟧\nUser:\nBye\nAssistant:\n⟦See you</s>⟧"


@pytest.fixture
def shown(world):
    """Each example as text, with ⟦brackets⟧ around what is trained."""

    def marked(ids, labels, tokenizer):
        assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
        edges = [0, *(at for at in range(1, len(ids)) if (labels[at] < 0) != (labels[at - 1] < 0)), len(ids)]
        pieces = [(tokenizer.decode(ids[a:b]), labels[a] >= 0) for a, b in pairwise(edges)]
        return "".join(f"⟦{text}⟧" if trained else text for text, trained in pieces)

    def show(path, *arguments, tokenizer=None):
        source = [f"data.path={path}"] if path else []
        output = call(
            "data", world.basics[0], "hardware.cache_dir=cache", *source, "eval.size=0", *arguments, "--json"
        ).out
        lines, tokenizer = [json.loads(line) for line in output.splitlines()], tokenizer or tiny.tokenizer()
        sides = [side for side in ("", "rejected_") if f"{side}labels" in lines[0]]
        return [marked(line[f"{side}input_ids"], line[f"{side}labels"], tokenizer) for line in lines for side in sides]

    return show


def save(name, content, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return name


def table(header=("question", "answer"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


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
    "clean.jsonl": lines(),
    "windows.jsonl": ("\n" + lines().replace("\n", "\r\n\r\n")).encode("utf-16"),
    "no_last_newline.jsonl": lines().rstrip(),
    "key_case.jsonl": lines(ROWS[:2]) + lines(ROWS[2:]).replace('"question"', '"Question "'),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": lines(),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS, "count": 4, "authors": []}, indent=1),
    "zipped.jsonl.gz": gzip.compress(lines().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_tokens(name, shown):
    assert shown(save(name, SAVED[name])) == TRAINED


@pytest.mark.parametrize("name", ["clean.jsonl", "array.json", "wrapped.json"])
def test_json_is_read_across_block_ends(name, shown, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", 3)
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
    save("splits/train-1.jsonl", lines()), save("splits/test.jsonl", lines(ROWS[:1]))
    for path in ("rows.parquet", "saved", "parts", "splits", "splits/tr*.jsonl"):
        assert shown(path) == TRAINED
    assert shown("saved", "data.split=test") == shown("splits", "data.split=test") == TRAINED[:1]
    assert shown("rows.parquet", "data.split=train[25%:-1]") == TRAINED[1:3]
    assert shown("splits", "eval.split=test", "eval.size=auto", "--eval") == TRAINED[:1]


def test_hub_ids_go_to_datasets_with_config_and_split(shown, monkeypatch):
    asked = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *args, split: asked.append((*args, split)) or datasets.Dataset.from_list(ROWS)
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
    "cyrillic.csv": ("question,answer\nпривет,да\n".encode("cp1251"), "line 2: the file is not all UTF-8"),
    "mixed.csv": ("question,answer\né,a\n".encode() + "é,b\n".encode("cp1252"), "line 3: the file is not all UTF-8"),
    "cut.jsonl": (lines()[:-9], "line 4: not valid JSON"),
    "bad_row.jsonl": (lines(ROWS[:1]) + "{'a': 1}\n" + lines(), "line 2: not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "ends before the list is closed"),
    "lacks_field.jsonl": (lines() + '{"question": "a"}', "line 5: this row has no field 'answer'"),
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
    assert shown(path, "data.max_length=6") == ["<s>a\n⟦bcd⟧"]
    summary = call("data", *world.basics, f"data.path={path}", "data.max_length=6").out
    assert "1 dropped (no response within data.max_length), 1 cut at 6 tokens" in summary
    assert "<s>a\n⟦bcd⟧" in summary


def test_alpaca_and_preferences(shown):
    row = {"instruction": "Add", "input": "1 2", "output": "3", "chosen": "Three.", "rejected": "No."}
    path = save("rows.json", json.dumps([row, row | {"input": "", "rejected": "Three."}]))
    assert shown(path) == ["<s>Add\n\n1 2\n⟦3</s>⟧", "<s>Add\n⟦3</s>⟧"]
    assert shown(path, "objective=dpo") == ["<s>Add\n\n1 2\n⟦Three.</s>⟧", "<s>Add\n\n1 2\n⟦No.</s>⟧"]
    assert shown(path, "data.response_field=chosen")[0] == "<s>Add\n\n1 2\n⟦Three.</s>⟧"
    turns = [{"role": role, "content": text} for role, text in CHAT[1:4]]
    whole = {side: [*turns, {"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    assert shown(save("chats.jsonl", lines([whole])), "objective=dpo", "model.chat_template=plain") == [
        f"<s>User:\nHi\nAssistant:\nHello</s>\nUser:\nBye\nAssistant:\n⟦{side}</s>⟧" for side in whole
    ]


@pytest.mark.parametrize(
    ("field", "role", "content", "names", "arguments"),
    [
        ("messages", "role", "content", {}, []),
        ("conversations", "from", "value", {"user": "human", "assistant": "gpt"}, []),
        ("utterances", "speaker", "text", {"user": "USER"}, []),
        (
            "log",
            "who",
            "said",
            {"user": "guest"},
            ["data.messages_field=log", "data.role_field=who", "data.content_field=said", "data.roles=guest:user"],
        ),
    ],
)
def test_chat_formats(field, role, content, names, arguments, shown):
    turns = [{role: names.get(who, who), content: text} for who, text in [*CHAT, ("user", "Unanswered")]]
    assert shown(save("chat.jsonl", lines([{field: turns}])), "model.chat_template=plain", *arguments) == [PLAIN_CHAT]


@pytest.fixture
def chat():
    return save("chat.jsonl", lines([{"messages": [{"role": role, "content": text} for role, text in CHAT]}]))


def test_marks_equal_those_of_a_template_with_generation_markers(chat, world):
    template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content + eos_token }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    ours = json.loads(
        call(
            "data", *world.basics, f"data.path={chat}", f"model.chat_template={save('t.jinja', template)}", "--json"
        ).out
    )
    messages = json.loads(Path(chat).read_text())["messages"]
    theirs = tiny.tokenizer().apply_chat_template(
        messages, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    assert ours["input_ids"] == theirs["input_ids"]
    assert ours["input_ids"].count(tiny.BOS) == 1
    assert [int(label >= 0) for label in ours["labels"]] == theirs["assistant_masks"]


def test_template_that_rewrites_earlier_turns_and_one_that_never_ends_a_turn(chat, shown):
    thinking = (
        "{% for m in messages %}[{{ m.role }}]{{ note if loop.last and m.role == 'assistant' }}"
        "{{ m.content }}</s>{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    )
    assert shown(chat, f"model.chat_template={thinking}", "model.template_args.note=(hm)") == [
        "[system]Be brief.</s>[user]Hi</s>[assistant]⟦Hello</s>⟧[user]Bye</s>[assistant]⟦(hm)See you</s>⟧"
    ]
    endless = "{% for m in messages[-2:] %}{{ m.content }}|{% endfor %}"
    assert shown(save("one.csv", "prompt,response\na,b"), f"model.chat_template={endless}") == ["a|⟦b|</s>⟧"]


def test_tool_turns_are_context_and_tool_calls_are_trained(shown):
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    )
    turns = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": None, "tool_calls": [{"x": 1.5}]},
        {"role": "tool", "content": "r"},
        {"role": "assistant", "content": [{"type": "text", "text": "a"}]},
    ]
    assert shown(save("tools.jsonl", lines([{"messages": turns}])), f"model.chat_template={template}") == [
        '[user]q</s>[assistant]⟦[{"x": 1.5}]</s>⟧[tool]r</s>[assistant]⟦a</s>⟧'
    ]


def test_train_on_all_and_chat_without_a_template(chat, shown, world):
    assert shown(save("one.csv", "prompt,response\na,b"), "data.train_on=all") == ["<s>⟦a\nb</s>⟧"]
    assert "model.chat_template=plain" in refused("data", *world.basics, f"data.path={chat}")
    assert "model.add_tokens=<|im_start|>,<|im_end|>" in refused(
        "data", *world.basics, f"data.path={chat}", "model.chat_template=chatml"
    )


def test_sources_and_held_out_examples(shown):
    both = (
        f"data.sources=[{{path: {save('a.jsonl', lines())}}}, "
        f"{{path: {save('b.csv', 'x,y' + chr(10) + 'p,r')}, prompt_field: x, response_field: y}}]"
    )
    assert shown(None, both) == [*TRAINED, "<s>p\n⟦r</s>⟧"]
    kept, held_out = shown("a.jsonl", "eval.size=0.25"), shown("a.jsonl", "eval.size=0.25", "--eval")
    assert (len(held_out), sorted(kept + held_out)) == (1, sorted(TRAINED))


def test_cache_is_keyed_by_content_and_settings(shown):
    def caches():
        return len([path for path in Path("cache/tokens").iterdir() if path.is_dir()])

    shown(save("a.jsonl", lines())), shown(save("b.jsonl", lines()))
    assert caches() == 1
    assert shown(save("a.jsonl", lines(ROWS[:1]))) == TRAINED[:1]
    shown("a.jsonl", "data.max_length=99"), shown("a.jsonl", "model.eos_token=<pad>")
    assert caches() == 4


def test_chat_tokens_that_the_base_never_learned_are_refused(smollm, chat):
    arguments = [f"model.name={smollm}", f"data.path={chat}", "hardware.cache_dir=cache", "model.chat_template=chatml"]
    message = refused("prepare", *arguments)
    assert "<|im_start|>, <|im_end|>, which" in message
    assert "lora.also_train=embed_tokens,lm_head" in message
    assert "Ready" in call("prepare", *arguments, "lora.also_train=embed_tokens,lm_head").out
    assert "Ready" in call("prepare", *arguments, "model.chat_template=plain").out


def test_a_token_whose_embedding_is_zero_is_refused(world, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(world.model)
    with torch.no_grad():
        model.get_input_embeddings().weight[tiny.EOS] = 0
    model.save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(world.model).save_pretrained(tmp_path / "model")
    assert "</s>, which" in refused(*world.basics, "model.name=model")
    write_only(*world.basics, "model.name=model", "method=full")


def test_a_template_that_moves_or_drops_the_system_prompt(chat, shown, world):
    """As Mistral's does: it goes before the last user turn, and only while that is the last message."""
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[I]{{ messages[0].content if WHEN }}{{ m.content }}[/I]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    dropping = f"model.chat_template={template.replace('WHEN', 'loop.last')}"
    assert "leaves out message 1 (system)" in refused("data", *world.basics, f"data.path={chat}", dropping)
    assert shown(chat, f"model.chat_template={template.replace('WHEN', 'loop.revindex <= 2')}") == [
        "[I]Hi[/I]⟦Hello</s>⟧[I]Be brief.Bye[/I]⟦See you</s>⟧"
    ]


@pytest.mark.parametrize("said", ["", "Wait."])
def test_tool_calls_under_a_template_that_rewrites_earlier_turns(said, shown, world):
    """As Qwen 3's does: only the last assistant turn gets a block for reasoning."""
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.content }}"
        "{{ '<pad>call' if m.tool_calls }}</s>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    turns = [
        {"role": role, "content": text}
        for role, text in (("user", "Q"), ("assistant", said), ("tool", "R"), ("assistant", "A"))
    ]
    turns[1]["tool_calls"] = [{"name": "f"}]
    assert shown(save("tools.jsonl", lines([{"messages": turns}])), f"model.chat_template={template}") == [
        f"[user]Q</s>[assistant]⟦{said}<pad>call</s>⟧[tool]R</s>[assistant]⟦(hm)A</s>⟧"
    ]
    for tools in (["search"], "search"):
        path = save("odd.jsonl", lines([{"messages": turns, "tools": tools}]))
        assert "odd.jsonl, line 1" in refused(
            "data", *world.basics, f"data.path={path}", f"model.chat_template={template}"
        )


def test_todays_date_does_not_reach_the_tokens(shown):
    date = """{% if strftime_now is defined %}{{ strftime_now("%d %b ") + strftime_now('%Y') }}{% endif %}"""
    template = "model.chat_template=" + date + "{% for m in messages %}|{{ m.content }}{% endfor %}"
    assert shown(save("one.csv", "prompt,response\na,b"), template) == ["01 Jan 2025|a⟦|b</s>⟧"]


def test_a_folders_test_file_is_never_trained_on(shown):
    save("folder/data.jsonl", lines(ROWS[:3])), save("folder/test.jsonl", lines(ROWS[3:]))
    assert shown("folder") == TRAINED[:3]
