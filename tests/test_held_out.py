"""What is evaluated on is not trained on."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.commands import call, refused
from support.data_files import lines, save

TEMPLATE = "model.chat_template=plain"


def answered(prompts):
    return [{"prompt": f"Question {prompt}?", "response": f"Answer {number}."} for number, prompt in enumerate(prompts)]


def prompts_of(examples):
    return {example.partition("⟦")[0].casefold() for example in examples}


def split(shown, rows, *arguments):
    path = save("rows.jsonl", lines(rows))
    return shown(path, *arguments), shown(path, *arguments, "--eval")


@settings(max_examples=12)
@given(st.lists(st.integers(1, 4), min_size=6, max_size=12), st.integers(1, 3), st.integers(0, 9))
def test_no_prompt_is_on_both_sides_and_no_row_is_lost(shown, repeats, size, seed):
    rows = answered([number for lap in range(4) for number, times in enumerate(repeats) if lap < times])
    train, held = split(shown, rows, f"eval.size={size}", f"train.seed={seed}")
    assert not prompts_of(train) & prompts_of(held)
    assert size <= len(held) < size + 4
    assert sorted(train + held) == sorted(shown("rows.jsonl"))


@pytest.mark.parametrize(
    ("objective", "rows"),
    [
        ("sft", answered(range(20)) * 5),
        (
            "sft",
            [row | {"prompt": change(row["prompt"])} for row in answered(range(20)) for change in (str, str.upper)],
        ),
        ("kto", [row | {"label": bool(number % 2)} for number, row in enumerate(answered([*range(20)] * 2))]),
        (
            "dpo",
            [
                {"prompt": row["prompt"], "chosen": row["response"], "rejected": "No."}
                for row in answered([*range(20)] * 2)
            ],
        ),
        ("classify", [{"text": f"Text {number}", "label": label} for number in range(20) for label in "ab"]),
    ],
    ids=["duplicates", "another case", "kto", "dpo", "classify"],
)
def test_rows_that_share_a_prompt_stay_together(shown, objective, rows):
    train, held = split(shown, rows, f"objective={objective}", "eval.size=0.3")
    if objective == "classify":
        assert not set(train) & set(held)
    else:
        assert held
        assert not prompts_of(train) & prompts_of(held)


def test_dialogues_go_by_their_opening_unless_it_is_a_greeting(shown):
    def dialogue(*said):
        return {"messages": [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(said)]}

    openings = [f"What is the right way to water fern number {number}?" for number in range(10)]
    threads = [
        dialogue(each, "Slowly.", *more) for each in openings for more in ((), ("Why?", "So."), ("How?", "Thus."))
    ]
    train, held = split(shown, threads, TEMPLATE, "eval.size=1")
    assert len(held) == 3
    assert not prompts_of(train) & prompts_of(held)
    assert (
        len(split(shown, [dialogue("Hi", "Hello.", each, "Slowly.") for each in openings], TEMPLATE, "eval.size=1")[1])
        == 1
    )


def test_where_all_rows_share_a_prompt_equal_ones_stay_together_and_the_overlap_is_counted(shown, world):
    train, held = split(shown, answered([0] * 20) * 2, "eval.size=4")
    assert (len(held), set(train) & set(held)) == (4, set())
    told = call("data", *world.basics, "data.path=rows.jsonl", "eval.size=4").out
    assert "Overlap: 4 of 4 evaluation examples have a prompt that is trained" in told


def test_named_evaluation_data_stays_out_of_training(shown, world):
    save("all/a.jsonl", lines(answered([*range(6), 7])))
    named = [f"eval.path={save('all/b.jsonl', lines(answered([6, 7, 8])))}", "eval.size=1"]
    assert shown("all", *named) == shown("all/a.jsonl")[:6]
    arguments = ("data", *world.basics, "data.path=all", *named)
    assert "in the evaluation data by their prompt: 4 examples" in call(*arguments).out
    assert "Overlap: 1 of 1 evaluation example" in call(*arguments, "eval.keep_apart=false").out
    assert "nothing of it is left to train on" in refused("data", *world.basics, "data.path=all", "eval.path=all")


def test_launch_eval_says_what_the_run_trained_on(world, real_run):
    shutil.copytree(real_run("single"), "run")
    path = save("test.jsonl", lines([*world.rows[:2], *answered([1])]))
    assert "trained on the prompts of 2 examples" in " ".join(call("eval", "run", f"eval.path={path}").text.split())


def test_duplicates_and_short_examples_can_be_left_out(shown):
    path = save("rows.jsonl", lines([*answered([1, 1]), *answered([1]), {"prompt": "a", "response": "b"}]))
    every = shown(path)
    assert shown(path, "data.deduplicate=true") == [every[0], every[1], every[3]]
    assert shown(path, "data.min_length=6") == every[:3]
