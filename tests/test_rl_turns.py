"""Prompts, tools and environments: the tokens that train are those that were sampled."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import trl

from benchmarks import rl, rl_tasks
from launcher.check import tiny
from launcher.check.batch import run_together
from launcher.data.examples import Tokens
from launcher.errors import Refusal
from launcher.models.tokenizer import load_tokenizer
from launcher.rewards.client import UserCode, tool_schemas
from launcher.rewards.messages import Problem
from launcher.rl.engines.base import Completion
from launcher.rl.rollouts import Player
from launcher.rl.turns import Turns
from launcher.spec.compose import compose
from launcher.tasks.inputs import prepare_data

from support.commands import call, curve, metrics, refused, write_only
from support.rl import REWARDS, job, planned, rollouts

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
QUESTION = [{"role": "user", "content": "2 + 3?"}]
CALL = {"name": "add", "arguments": {"first": 2, "second": 3}}


def chat_model(template, *special):
    folder, tokenizer = tiny.save_model(Path("chat").absolute(), vocab_size=300), tiny.tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template, tokenizer.eos_token = (TEMPLATES / f"{template}.jinja").read_text(), special[0]
    tokenizer.save_pretrained(folder)
    return f"model.name={folder}"


class Scripted:
    """In place of an engine, since a random model makes no tool calls."""

    def __init__(self, *turns):
        self.turns, self.asked = iter(turns), []

    def generate(self, requests):
        self.asked += requests
        ids = next(self.turns)
        return [Completion(ids, [-1.0] * len(ids)) for _ in requests]


def play(spec, *texts):
    tokenizer = load_tokenizer(spec.model)
    turns = Turns(spec, tokenizer, tool_schemas(spec))
    engine = Scripted(*(tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts))
    problems = {0: Problem("row 1", QUESTION, False, "5", {}, (0,))}
    ids = np.array(turns.prompt(QUESTION), np.int32)
    prompt = Tokens(ids, np.zeros(len(ids), bool))
    with closing(UserCode(spec)) as code:
        (rollout,) = Player(spec, engine, turns, code, {}).groups(problems, {0: prompt}, 1, 1, 1)[0]
    return rollout, turns, tokenizer


@pytest.mark.parametrize(
    ("template", "special", "calling"),
    [
        ("qwen2_5", ["<|im_end|>", "<|im_start|>"], f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>"),
        (
            "llama3_1",
            ["<|eot_id|>", "<|start_header_id|>"],
            json.dumps(CALL).replace("arguments", "parameters") + "<|eot_id|>",
        ),
    ],
)
def test_a_rollout_with_a_call_is_the_templates_own_dialogue_and_the_result_is_not_trained(
    world, template, special, calling
):
    spec = compose(
        job(world, chat_model(template, *special), f"rl.tools={REWARDS}:add", "rl.reward=exact", "rl.max_tokens=400")
    )
    rollout, turns, tokenizer = play(spec, calling, f"5{special[0]}")
    called = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    dialogue = [*QUESTION, called, {"role": "tool", "content": "5"}]
    asked = tokenizer.apply_chat_template(dialogue, tools=turns.tools, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(rollout.ids) == f"{asked}5{special[0]}"
    sequence = rollout.tokens()
    assert tokenizer.decode(sequence.ids[sequence.loss_mask]) == f"{calling}5{special[0]}"
    assert rollout.rewards == {"exact": 1}


def test_a_turn_stays_as_sampled_where_its_template_would_rewrite_it(world):
    model = chat_model("qwen3", "<|im_end|>", "<|im_start|>")
    spec = compose(job(world, model, f"rl.environment={REWARDS}:Echo", "~rl.reward", "rl.max_tokens=400"))
    thinking = "<think>\n\n\nhm</think>  a<|im_end|>"  # the template drops an earlier turn's reasoning
    rollout, _, tokenizer = play(spec, thinking, "b<|im_end|>", "c<|im_end|>")
    between = "\n<|im_start|>user\nmore </s><|im_end|>\n<|im_start|>assistant\n"
    assert (
        tokenizer.decode(rollout.ids[rollout.prompt_tokens :]) == f"{thinking}{between}b<|im_end|>{between}c<|im_end|>"
    )
    assert tiny.EOS not in rollout.ids, "an environment's text stays text"
    assert " #" in tokenizer.decode(rollout.ids[: rollout.prompt_tokens])
    assert int(rollout.rewards["environment"]) == 3


def test_wrong_calls_are_told_to_the_model_and_a_tool_that_hangs_stops_the_run(world):
    model, tools = chat_model("qwen2_5", "<|im_end|>", "<|im_start|>"), f"rl.tools={REWARDS}:add,{REWARDS}:stuck"
    spec = compose(job(world, model, tools, "rl.reward=exact", "rl.max_tokens=900", "rl.timeout_seconds=0.2"))

    def calling(name, **arguments):
        return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"

    rollout = play(spec, calling("eval", code="1") + calling("add", first=1) + "<|im_end|>", "<tool_call>{<|im_end|>")[
        0
    ]
    assert [each["role"] for each in rollout.messages] == ["assistant", "tool", "tool", "assistant"]
    assert "there is no tool eval" in rollout.messages[1]["content"]
    assert (rollout.tool_errors, rollout.cut_off) == (2, False)
    assert play(spec.replace({"rl.max_turns": 1}), calling("add", first=1, second=1) + "<|im_end|>")[0].cut_off
    with pytest.raises(Refusal, match="the tool stuck, on row 1, gave no answer"):
        play(spec, calling("stuck", seconds=1000) + "<|im_end|>")


@pytest.mark.sweep
def test_a_template_whose_calls_cannot_be_read_is_refused(world):
    tools = f"rl.tools={REWARDS}:add"
    assert "has no way to write a tool call" in refused("prepare", *job(world, tools))
    model = chat_model("qwen3_5_think", "<|im_end|>", "<|im_start|>")
    assert "they are not JSON" in refused("prepare", *job(world, tools, model, "data.max_length=4096"))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "2 + 3?", "answer": 5}, "5"),
        ({"prompt": QUESTION, "solution": "5", "problem": "other"}, "5"),
        ({"prompt": json.dumps(QUESTION)}, None),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "5"}]}, "5"),
        ({"conversations": [{"from": "human", "value": "2 + 3?"}], "ground_truth": "5"}, "5"),
    ],
)
def test_a_prompt_is_what_the_model_gets_at_inference_however_the_row_spells_it(world, row, expected):
    tiny.write_jsonl(Path("rows.jsonl"), [row])
    spec = compose(job(world, chat_model("qwen2_5", "<|im_end|>"), "data.path=rows.jsonl", "rl.system_prompt=Add."))
    (example,) = prepare_data(spec).corpus.train
    chat = [{"role": "system", "content": "Add."}, *QUESTION]
    wanted = load_tokenizer(spec.model).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert example.sequences[0].ids.tolist() == wanted
    assert example.fields["expected"] == expected


def test_blank_lines_and_another_place_leave_the_data_the_same_and_long_prompts_are_not_cut(world):
    rows = [{"prompt": "a", "answer": "1"}, {"prompt": "b" * 99, "answer": "2"}, {"prompt": "c", "answer": "3"}]
    tiny.write_jsonl(Path("one.jsonl"), rows)
    Path("two.jsonl").write_text("\n\n" + Path("one.jsonl").read_text())
    tiny.write_jsonl(Path("three.jsonl"), [*rows[:2], rows[2] | {"answer": "4"}])
    settings = [job(world, f"data.path={name}.jsonl", "data.max_length=20") for name in ("one", "two", "three")]
    one, two, three = (prepare_data(compose(each)).corpus.fingerprint() for each in settings)
    assert one == two != three
    said = call("data", *settings[0], "data.too_long=cut").out
    assert "2 examples to train on" in said
    assert "a prompt that is cut would ask something else" in " ".join(said.split())


@pytest.mark.slow
def test_rewards_get_text_or_messages_as_the_row_has_them(world):
    tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "2 + 3?", "level": 1}, {"prompt": QUESTION, "level": 2}])
    run_together([planned(world, "run", "data.path=rows.jsonl", f"rl.reward={REWARDS}:as_given", "train.steps=1")])
    lines = list(map(json.loads, Path("run/rollouts.jsonl").read_text().split("\n")[:-1]))
    as_text, as_messages = (line for line in lines if "given" in line)
    assert as_text["given"] == {
        "prompt": "2 + 3?",
        "completion": as_text["completion"],
        "columns": ["completion_ids", "level", "log_metric", "trainer_state"],
    }
    assert as_messages["given"]["prompt"] == QUESTION
    assert as_messages["given"]["completion"] == [{"role": "assistant", "content": as_messages["completion"]}]


@pytest.mark.slow
@pytest.mark.sweep
def test_a_two_turn_tool_task_learns_and_is_the_same_on_two_ranks(tmp_path):
    rl_tasks.write_doors(tmp_path)
    fine_tune, settings = rl.doors_settings(tmp_path)
    write_only(*fine_tune)
    run_together([Path("sft")])
    write_only(*settings, "train.steps=36", "output_dir=run")
    write_only(*settings, "train.steps=2", "hardware=2cpu", "strategy=fsdp", "output_dir=sharded")
    run_together([Path("run"), Path("sharded")])
    rewards = curve(Path("run"), "reward")
    assert sum(rewards[:3]) / 3 < 0.6 < 0.8 < sum(rewards[-3:]) / 3
    assert metrics("run")[-1]["turns"] > 1.9
    assert max(curve(Path("run"), "logprob_gap")) < 1e-4
    assert rollouts("sharded", "completion") == rollouts("run", "completion")[:128]
