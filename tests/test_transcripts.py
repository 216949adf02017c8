"""Responses that hold their prompt, transcripts, and layouts other than the tokenizer's own."""

import pytest

from support.commands import call
from support.data_files import lines, save

PLAIN = "model.chat_template=plain"
OPENING = "\n\nHuman: Tea?\n\nAssistant: Which?\n\nHuman: Green.\n\nAssistant: "
LAID_OUT = "<s>User:\nTea?\nAssistant:\nWhich?</s>\nUser:\nGreen.\nAssistant:\n"


def one(row):
    return save("rows.jsonl", lines([row]))


def test_a_pair_that_repeats_its_prompt_has_it_once(shown):
    row = {"prompt": "Is it 2?", "chosen": "Is it 2? Yes.", "rejected": "Is it 2?\nNo."}
    assert shown(one(row), "objective=dpo") == ["<s>Is it 2?\n⟦Yes.</s>⟧", "<s>Is it 2?\n⟦No.</s>⟧"]
    assert shown(one(row)) == ["<s>Is it 2?\n⟦Yes.</s>⟧"]


def test_a_greeting_or_a_lone_response_may_start_as_its_prompt_does(shown, world):
    greeting = {"prompt": "Hello", "chosen": "Hello there", "rejected": "Hello!"}
    assert shown(one(greeting), "objective=dpo")[0] == "<s>Hello\n⟦Hello there</s>⟧"
    assert shown(one({"prompt": "Is it 2?", "response": "Is it 2? Yes."})) == ["<s>Is it 2?\n⟦Is it 2? Yes.</s>⟧"]
    assert "starts with its prompt" in call("data", *world.basics, "data.path=rows.jsonl").out


def test_transcripts_become_dialogues_that_share_their_prompt(shown):
    row = {"chosen": OPENING + "Here.", "rejected": OPENING + "Here is none.\n\nHuman: Oh.\n\nAssistant: Sorry."}
    rejected = "⟦Here is none.</s>⟧\nUser:\nOh.\nAssistant:\n⟦Sorry.</s>⟧"
    assert shown(one(row), PLAIN, "objective=dpo") == [LAID_OUT + "⟦Here.</s>⟧", LAID_OUT + rejected]
    assert shown(one(row), PLAIN, "data.train_on=last") == [LAID_OUT + "⟦Here.</s>⟧"]


@pytest.mark.parametrize("template", [[], [PLAIN]])
def test_other_texts_are_split_before_the_first_word_that_differs(shown, world, template):
    rows = [{"chosen": "The sky is blue.", "rejected": "The sky is black."}, {"chosen": "Yes.", "rejected": "Yet no."}]
    path = save("rows.jsonl", lines(rows))
    assert shown(path, "objective=dpo", *template) == ["<s>The sky is⟦ blue.</s>⟧", "<s>The sky is⟦ black.</s>⟧"]
    assert "1 row with no start that" in call("data", *world.basics, f"data.path={path}", "objective=dpo").out


@pytest.mark.parametrize("is_bare", ["m.content is none", "not m.content"])
def test_a_template_that_writes_calls_only_without_text_keeps_the_row(shown, world, is_bare):
    template = (
        f"model.chat_template={{% for m in messages %}}[{{{{ m.role }}}}]{{% if {is_bare} %}}"
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    calling = {"role": "assistant", "content": "Let me look.", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
    turns = [{"role": "user", "content": "Q"}, calling, {"role": "tool", "content": "R"}]
    path = one({"messages": [*turns, {"role": "assistant", "content": "A"}]})
    assert shown(path, template) == ['[user]Q</s>[assistant]⟦f{"x": 1}</s>⟧[tool]R</s>[assistant]⟦A</s>⟧']
    assert "leaves out the text beside a tool call" in call("data", *world.basics, f"data.path={path}", template).out


def test_alpacas_layout(shown):
    rows = [{"instruction": "Add.", "input": each, "output": "3"} for each in ("1 2", "")]
    task, request = (
        "<s>Below is an instruction that describes a task",
        "Write a response that appropriately completes the request.",
    )
    assert shown(save("rows.jsonl", lines(rows)), "model.chat_template=alpaca") == [
        f"{task}, paired with an input that provides further context. {request}\n\n### Instruction:\nAdd.\n\n"
        "### Input:\n1 2\n\n### Response:\n⟦3</s>⟧",
        f"{task}. {request}\n\n### Instruction:\nAdd.\n\n### Response:\n⟦3</s>⟧",
    ]
