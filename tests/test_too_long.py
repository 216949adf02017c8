"""Rows with more tokens than `data.max_length`, and plain text's windows."""

import pytest

from support.commands import call, refused
from support.data_files import lines, save

SHORT, LONG = {"prompt": "a", "response": "b"}, {"prompt": "c", "response": "d" * 30}


def test_by_default_no_response_is_trained_without_its_end(shown, world):
    path = save("rows.jsonl", lines([SHORT] * 199 + [LONG]))
    assert set(shown(path, "data.max_length=20")) == {"<s>a\n⟦b</s>⟧"}
    told = " ".join(call("data", *world.basics, f"data.path={path}", "data.max_length=20").out.split())
    assert "1 of 200 rows pass 20 tokens" in told
    assert "data.max_length=34 keeps every row whole" in told


def test_a_dialogue_keeps_the_turns_that_fit(shown):
    turns = [
        {"role": ("user", "assistant")[at % 2], "content": said} for at, said in enumerate(["a", "b", "c", "d" * 30])
    ]
    path = save("rows.jsonl", lines([{"messages": turns}]))
    assert shown(path, "model.chat_template=plain", "data.max_length=50") == ["<s>User:\na\nAssistant:\n⟦b</s>⟧"]


def test_many_long_rows_are_refused_until_the_user_chooses(shown, world):
    path = save("rows.jsonl", lines([SHORT] * 20 + [LONG] * 11))
    told = refused("data", *world.basics, f"data.path={path}", "data.max_length=20")
    assert "11 of the 31 rows" in told
    assert "data.max_length=34 keeps every row whole" in told
    assert len(shown(path, "data.max_length=20", "data.too_long=drop")) == 20


@pytest.mark.parametrize("arguments", [["objective=reward"], ["objective=dpo", "data.too_long=cut"]])
def test_pairs_that_differ_only_past_the_limit_are_dropped(shown, world, arguments):
    rows = [{"prompt": "a", "chosen": start + "x", "rejected": start + "y"} for start in ("", "z" * 30)]
    arguments = [*arguments, "data.max_length=20"]
    assert len(shown(save("rows.jsonl", lines(rows)), *arguments)) == 2
    assert "equal within data.max_length" in call("data", *world.basics, "data.path=rows.jsonl", *arguments).out


def test_shortening_shares_the_limit_between_prompt_and_response(shown):
    sizes = [(30, 2), (1, 30), (28, 9)]
    path = save("rows.jsonl", lines([{"prompt": "p" * a, "response": "r" * b} for a, b in sizes]))
    expected = ["<s>pppppppp⟦rr</s>⟧", "<s>p\n⟦rrrrrrrrr⟧", "<s>pppppppp⟦rrr⟧"]
    assert shown(path, "data.max_length=12", "data.too_long=shorten") == expected


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ("overlap", ["<s>⟦abc⟧", "c⟦de</s>⟧", "<s>⟦f</s>⟧"]),
        ("apart", ["<s>⟦abc⟧", "d⟦e</s>⟧", "<s>⟦f</s>⟧"]),
        ("joined", ["<s>⟦abc⟧", "d⟦e</s><s>⟧", "f⟦</s>⟧"]),
    ],
)
def test_windows(shown, windows, expected):
    path = save("rows.jsonl", lines([{"text": "abcde"}, {"text": "f"}]))
    assert shown(path, "data.max_length=4", f"data.windows={windows}") == expected
