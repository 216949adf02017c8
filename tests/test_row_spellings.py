"""Rows as other people's data sets spell them: each gives the same tokens as the plain row, or is told of."""

import json

import datasets
import numpy as np
import pytest

from launcher.check import tiny

from support.commands import call, refused
from support.data_files import lines, save

TEMPLATE = (
    "model.chat_template={{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]"
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>"
    "{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
Q, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
S, R = {"role": "system", "content": "S"}, Q | {"content": "R"}
PLAIN = "[user]Q</s>[assistant]⟦A</s>⟧"
THINKS = "[user]Q</s>[assistant]⟦(T)A</s>⟧"
SECOND = "[user]Q</s>[assistant]A</s>[user]Q</s>[assistant]⟦A</s>⟧"
CALLS = '[user]Q</s>[assistant]⟦f{"x": 1}</s>⟧[tool]R</s>[assistant]⟦A</s>⟧'
FUNCTION, RESULT = {"name": "f", "arguments": {"x": 1}}, {"role": "tool", "content": "R"}


def chat(*messages, **fields):
    return {"messages": list(messages)} | fields


def calling(call, content=""):
    return A | {"content": content, "tool_calls": [call]}


SHAPES = {
    "completion beside messages": (chat(Q, completion="A"), PLAIN),
    "completion as messages": (chat(Q, A, Q, completion=[A]), SECOND),
    "completion that repeats the answer": (chat(Q, A, completion="A"), PLAIN),
    "solution beside a finished dialogue": (chat(Q, A, solution="S"), PLAIN),
    "train false": (chat(Q, A | {"train": False}, Q, A), SECOND),
    "weight as text": (chat(Q, A | {"Weight": "0.0"}, Q, A | {"Weight": None}), SECOND),
    "last turn not trained": (chat(Q, A, Q, A | {"loss": False}), PLAIN),
    "history as messages": ({"history": [Q, A], "prompt": "Q", "response": "A"}, SECOND),
    "thinking field": (chat(Q, A | {"thinking": "T"}), THINKS),
    "think tags": (chat(Q, A | {"content": "<think>\nT\n</think>\n\nA"}), THINKS),
    "only the closing tag": ({"prompt": "Q", "response": "T</think>A"}, THINKS),
    "reasoning column": ({"prompt": "Q", "response": "A", "reasoning_content": "T"}, THINKS),
    "thinking part": (
        chat(Q, A | {"content": [{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "A"}]}),
        THINKS,
    ),
    "Gemini's parts": (chat({"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": ["A"]}), PLAIN),
    "parts as a prompt": ({"prompt": [{"type": "input_text", "text": "Q"}], "response": ["A"]}, PLAIN),
    "cells as pandas saves them": ({"prompt": str([Q]), "completion": str([A])}, PLAIN),
    "cells as pandas saves arrays": (chat() | {"messages": str(np.array([Q, A, Q, A]))}, PLAIN + PLAIN),
    "completion that goes on with the dialogue": (
        {"prompt": [Q], "completion": [A, R, A]},
        PLAIN + PLAIN.replace("Q", "R"),
    ),
    "completion that repeats the last prompt": ({"prompt": [Q, A, Q], "completion": [Q, A]}, SECOND),
    "completion that repeats all but the system prompt": (
        {"prompt": [S, Q], "completion": [Q, A]},
        "[system]S</s>" + PLAIN,
    ),
    "completion that adds a system prompt": ({"prompt": "Q", "chosen": [S, Q, A]}, "[system]S</s>" + PLAIN),
    "system prompt in parts": (chat(Q, A, system=[{"type": "text", "text": "S"}]), "[system]S</s>" + PLAIN),
    "reasoning column beside messages": ({"prompt": [Q], "response": [A], "reasoning_content": "T"}, THINKS),
    "a closing tag that is only mentioned": (
        chat(Q, A | {"content": "A `</think>` A"}),
        PLAIN.replace("⟦A", "⟦A `</think>` A"),
    ),
    "a prompt that quotes messages": (
        {"prompt": f"{json.dumps([Q])} or {json.dumps([A])}", "response": "A"},
        PLAIN.replace("Q", f"{json.dumps([Q])} or {json.dumps([A])}"),
    ),
    "arguments as params": (chat(Q, calling({"name": "f", "arguments": None, "params": {"x": 1}}), RESULT, A), CALLS),
    "arguments beside the function": (
        chat(Q, calling({"function": {"name": "f"}, "arguments": {"x": 1}}), RESULT, A),
        CALLS,
    ),
    "function as a name": (chat(Q, calling({"function": "f", "args": {"x": 1}}), RESULT, A), CALLS),
    "a result that has a type among its fields": (
        chat(Q, calling(FUNCTION), RESULT | {"content": {"type": "text", "text": "R", "url": "u"}}, A),
        CALLS.replace("]R", ']{"type": "text", "text": "R", "url": "u"}'),
    ),
    "Gemini's calls": (
        chat(
            Q,
            {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"x": 1}}, "thoughtSignature": "s"}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": "R"}}]},
            A,
        ),
        CALLS,
    ),
    "function_call field": (
        chat(Q, {"role": "assistant", "function_call": FUNCTION}, RESULT | {"role": "function"}, A),
        CALLS,
    ),
    "calls as a JSON string": (chat(Q, A | {"content": None, "tool_calls": json.dumps([FUNCTION])}, RESULT, A), CALLS),
    "Anthropic's blocks": (
        chat(
            Q,
            A | {"content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}]},
            Q | {"content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "R"}]}]},
            A,
        ),
        CALLS,
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(name, shown):
    assert shown(save("rows.jsonl", lines([SHAPES[name][0]])), TEMPLATE) == [SHAPES[name][1]]


TOLD = {
    "Dropped 1 row with an image in a message": chat(Q | {"content": [{"type": "image_url", "image_url": "x"}]}, A),
    "set data.ignore_fields=audio": chat(Q, A, audio="a.wav"),
    "Dropped 1 row with a false label": chat(Q, A, label="FALSE"),
    "every turn marked not to be trained": chat(Q, A | {"weight": 0}),
    "arguments are not a JSON object": chat(Q, A | {"tool_calls": [FUNCTION | {"arguments": "{x"}]}),
    "messages after the last trained turn are left out": chat(Q, A, Q),
    "the assistant speaks before there is a prompt": chat(A, Q, A),
    "a user's message is blank": chat(Q | {"content": None}, A),
    "neither 0 nor 1": chat(Q, A | {"weight": 0.5}),
    "the system field is left out": chat({"role": "system", "content": "S"}, Q, A, system="Other"),
    "a tool call that has 'kwargs', and no arguments": chat(Q, calling({"name": "f", "kwargs": {"x": 1}})),
    "part of a message marked not to be trained": chat(
        Q, A | {"content": [{"type": "text", "text": "A", "train": False}]}
    ),
    "a file in a message": chat(Q | {"content": [{"text": "Q", "inline_data": {"data": "AA=="}}]}, A),
    "the label is 0, and the row is trained": chat(Q, A, label=0),
    "the answer in the field beside them is trained": chat(Q, A, Q, answer="A"),
    "the prompt is left out": chat(R, completion=[Q, A]),
    "with no opening tag": chat(Q, A | {"content": "T\n</think>\nA"}),
    "Fields that are not used: functions in 1 row": chat(Q, A, functions=["f"]),
    "Fields that are not used: messages.content.is_error": chat(
        Q, calling(FUNCTION), Q | {"content": [{"type": "tool_result", "content": "R", "is_error": True}]}, A
    ),
    "Fields that are not used: hint in 1 row": chat(Q, A, hint="H", empty=""),
    "Fields that are not used: messages.mood in 1 row": chat(Q | {"mood": "glad"}, A),
}


@pytest.mark.parametrize("told", TOLD)
def test_what_does_not_reach_the_tokens_is_told(told, world):
    path = save("rows.jsonl", lines([chat(Q, A), TOLD[told]]))
    said = call("data", *world.basics, f"data.path={path}", TEMPLATE, "--examples=0").out
    assert told in said
    assert "(first: line 2)" in said or told.startswith("Fields")


@pytest.mark.parametrize(
    ("template", "said", "told"),
    [
        (
            TEMPLATE.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
            calling(FUNCTION, "x"),
            "beside a tool call",
        ),
        (
            TEMPLATE.replace("m.tool_calls or []", "[]"),
            calling({"tool": "f"}, "A"),
            "a tool call that the template leaves out",
        ),
    ],
)
def test_what_a_template_leaves_out_is_not_found_by_chance(template, said, told, world):
    path = save("rows.jsonl", lines([chat(Q, A), chat(Q, said)]))
    assert told in call("data", *world.basics, f"data.path={path}", template, "--examples=0").out


@pytest.mark.parametrize("row", [chat(Q, A, tools=[{"name": "\ud83d"}]), chat(Q | {"name": "\ud83d"}, A)])
def test_half_a_character_is_refused_wherever_it_is(row, world):
    path = save("rows.jsonl", json.dumps(row))
    assert "half of a UTF-16 character" in refused("data", *world.basics, f"data.path={path}", TEMPLATE)


def test_ignored_fields_are_as_if_absent(shown):
    row = chat(Q, A | {"reasoning_content": "T", "weight": 0}, image="a.png", label=False)
    ignored = "data.ignore_fields=image,label,weight,reasoning_content"
    assert shown(save("rows.jsonl", lines([row])), TEMPLATE, ignored) == [PLAIN]


def test_only_the_last_turn_or_every_token(shown, world):
    path = save("rows.jsonl", lines([chat(Q, A, Q, A)]))
    assert shown(path, TEMPLATE, "data.train_on=last") == [SECOND]
    assert shown(path, TEMPLATE, "data.train_on=all") == ["[⟦user]Q</s>[assistant]A</s>[user]Q</s>[assistant]A</s>⟧"]
    path = save("marked.jsonl", lines([chat(Q, A | {"weight": 0}, Q, A)]))
    assert "would train it" in refused("data", *world.basics, f"data.path={path}", TEMPLATE, "data.train_on=all")


def test_a_later_row_may_add_an_instruction_to_an_input(shown):
    rows = [{"input": "a", "output": "b"}, {"instruction": "Do", "input": "a", "output": "b"}]
    assert shown(save("rows.jsonl", lines(rows))) == ["<s>a\n⟦b</s>⟧", "<s>Do\n\na\n⟦b</s>⟧"]


def test_nested_fields(shown, world):
    path = save("rows.jsonl", lines([{"in": {"q": "Q"}, "answers": [{"text": "A"}, {"text": "B"}]}]))
    assert shown(path, "data.prompt_field=in.q", "data.response_field=answers.1.text") == ["<s>Q\n⟦B</s>⟧"]
    arguments = ("data", *world.basics, f"data.path={path}", "data.prompt_field=in.q")
    assert "a list of 2 values" in refused(*arguments, "data.response_field=answers.text")
    assert "no field 'answers.words'" in refused(*arguments, "data.response_field=answers.words")


@pytest.mark.parametrize("messages", [[Q, A], [S, A]])
def test_a_dialogue_in_json_that_a_prompt_asks_for_stays_text(messages, shown):
    reply = json.dumps(messages)
    assert shown(save("rows.jsonl", lines([{"prompt": "Write one", "response": reply}]))) == [
        f"<s>Write one\n⟦{reply}</s>⟧"
    ]


def test_the_nulls_that_parquet_adds_to_arguments_are_not_trained(shown):
    rows = [chat(Q, A | {"content": "", "tool_calls": [{"name": "f", "arguments": {name: 1}}]}) for name in "xy"]
    datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
    assert shown("rows.parquet", TEMPLATE) == [f'[user]Q</s>[assistant]⟦f{{"{name}": 1}}</s>⟧' for name in "xy"]


def test_rows_that_are_tokens_already(shown, world):
    ids = tiny.tokenizer()("abc</s>")["input_ids"]
    rows = [
        {
            "input_ids": [0, *ids],
            "attention_mask": [0, 1, 1, 1, 1, 1],
            "labels": [0, -100, -100, *ids[2:]],
            "text": "x",
        },
        {"input_ids": ids, "completion_mask": [0, 0, 0, 1, 1]},
        {"input_ids": ids},
    ]
    assert shown(save("rows.jsonl", lines(rows))) == ["<s>a⟦bc</s>⟧", "<s>ab⟦c</s>⟧", "<s>⟦abc</s>⟧"]
    for row, told in (
        ({"input_ids": ids, "labels": [*ids[1:], -100]}, "Do not shift"),
        ({"input_ids": ids, "labels": ids[1:]}, "5 input_ids, and 4 values in labels"),
        ({"input_ids": [1, 10**6]}, "another tokenizer"),
        ({"input_ids": "words"}, "list of whole numbers"),
    ):
        assert told in refused("data", *world.basics, f"data.path={save('bad.jsonl', lines([row]))}")
