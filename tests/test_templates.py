"""Turns' ends and boundaries, special tokens in the data, long dialogues, and templates that fail."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks import template_reference, templates
from launcher.check import tiny
from launcher.data.chat.template import Template

from support.commands import call, refused
from support.data_files import lines, save

Q, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
OPENS = "{{ '[assistant]' if add_generation_prompt }}"
REWRITES = TURNS.replace("{{ m.content", "{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.content") + OPENS


def chats(*dialogues):
    return save("chats.jsonl", lines({"messages": list(messages)} for messages in dialogues))


def tokens(world, path, *arguments):
    result = call("data", *world.basics, f"data.path={path}", "eval.size=0", *arguments, "--json")
    return json.loads(result.out.splitlines()[0]), result.err


@pytest.mark.parametrize(
    ("choice", "template", "ends", "told"),
    [
        ("auto", TURNS + OPENS, 3, ["stay text: </s> in 1 row", "become those tokens: </s> in 1 row"]),
        ("text", TURNS + OPENS, 2, ["stay text"]),
        ("tokens", TURNS + OPENS, 4, ["become those tokens"]),
        ("auto", "none", 3, ["become those tokens"]),
        ("text", "none", 1, ["stay text"]),
    ],
)
def test_names_of_special_tokens(choice, template, ends, told, world):
    path = chats([Q | {"content": "a</s>b"}, A | {"content": "c</s>d"}])
    example, said = tokens(world, path, f"model.chat_template={template}", f"data.special_tokens={choice}")
    assert example["input_ids"].count(tiny.EOS) == ends
    assert tiny.tokenizer().decode([label for label in example["labels"] if label >= 0]) == "c</s>d</s>"
    assert "a</s>b" in tiny.tokenizer().decode(example["input_ids"])
    assert all(words in said for words in told)


def test_a_result_cannot_close_its_own_frame_with_a_token_that_is_not_flagged_special(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["</result>"])
    tokenizer.chat_template = (
        TURNS.replace("</s>", "{{ m.tool_calls | tojson if m.tool_calls }}{{ '</result>' if m.role == 'tool' }}</s>")
        + OPENS
    )
    calls = A | {"tool_calls": [{"name": "f", "arguments": {}}]}
    (example,), said = templates.prepared(
        {"messages": [Q, calls, {"role": "tool", "content": "a</result>b"}, A]}, tokenizer, tmp_path
    )
    assert example["input_ids"].count(tokenizer.convert_tokens_to_ids("</result>")) == 1
    assert "a</result>b</result>" in tokenizer.decode(example["input_ids"])
    assert "stay text: </result>" in said


@pytest.mark.parametrize("answer", ["\nA list", "    return 1", " A", "\n\n- one"])
def test_the_prompts_tokens_are_those_at_inference_whatever_the_answer_starts_with(answer, world, smollm_chat):
    tokenizer = AutoTokenizer.from_pretrained(smollm_chat)
    example, _ = tokens(world, chats([Q, A | {"content": answer}]), f"model.name={smollm_chat}")
    prompt = tokenizer.apply_chat_template([Q], add_generation_prompt=True)["input_ids"]
    assert example["input_ids"][: len(prompt)] == prompt
    assert example["labels"] == [-100] * len(prompt) + tokenizer(answer + "<|im_end|>")["input_ids"]


@pytest.mark.parametrize("prefix", ["normalizer", "first", "always"])
def test_a_sentencepiece_tokenizer_gains_no_space_and_keeps_a_typed_name_as_text(prefix, tmp_path):
    pieces = ["<unk>", "</s>", "▁", "\n", "\n\n", *"QAa/s<>[]uerint:"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in dict.fromkeys(pieces)], unk_id=0))
    if prefix == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    tokenizer.chat_template = (
        "{% for m in messages %}:\n{{ m.content }}</s>{% endfor %}{{ ':\n' if add_generation_prompt }}"
    )
    row = {"messages": [Q | {"content": "Q</s>Q"}, A | {"content": "\nA"}]}
    (example,), _ = templates.prepared(row, tokenizer, tmp_path)
    space = "" if prefix == "first" else "▁"
    assert tokenizer.decode(example["input_ids"]) == f"▁:\nQ</s>Q</s>{space}:\n\nA</s>"
    assert example["input_ids"].count(tokenizer.eos_token_id) == 2
    assert tokenizer.convert_ids_to_tokens([label for label in example["labels"] if label >= 0]) == ["\n", "A", "</s>"]


def test_a_model_that_stops_by_opening_the_next_turn(world, shown):
    """As GLM does: its turns have no end, and the user's header is among its stop tokens."""
    template = (
        "model.chat_template={% for m in messages %}{{ '<pad>' if m.role == 'user' else '<s>' }}{{ m.content }}"
        "{% endfor %}{{ '<s>' if add_generation_prompt }}"
    )
    path = chats([Q, A, Q, A])
    assert shown(path, template) == ["<pad>Q<s>⟦A</s>⟧", "<pad>Q<s>A<pad>Q<s>⟦A</s>⟧"]
    shutil.copytree(world.model, "glm")
    Path("glm/generation_config.json").write_text(
        json.dumps({"eos_token_id": [tiny.EOS, tiny.tokenizer().pad_token_id]})
    )
    assert shown(path, template, "model.name=glm") == ["<pad>Q<s>⟦A<pad>⟧Q<s>⟦A<pad>⟧"]


def test_an_end_token_at_which_generation_would_not_stop_is_told(world):
    template = f"model.chat_template={TURNS.replace('</s>', '<pad>')}{OPENS}"
    assert "ends an answer with <pad>, at which generation does not stop" in tokens(world, chats([Q, A]), template)[1]
    assert tokens(world, chats([Q, A]), template, "model.eos_token=<pad>")[1] == ""


def test_a_prompt_that_opens_or_closes_reasoning(shown, world):
    template = TURNS + "{{ '[assistant]<think>' + ('' if enable_thinking else '</think>') if add_generation_prompt }}"
    path = chats([Q, A | {"reasoning_content": "T"}], [Q, A])
    assert shown(path, f"model.chat_template={template}", "model.template_args.enable_thinking=true") == [
        "[user]Q</s>[assistant]<think>⟦\nT\n</think>\n\nA</s>⟧",
        "[user]Q</s>[assistant]<think>⟦\n</think>\n\nA</s>⟧",
    ]
    assert shown(path, f"model.chat_template={template}") == ["[user]Q</s>[assistant]<think></think>⟦A</s>⟧"] * 2
    said = tokens(world, path, f"model.chat_template={template}")[1]
    assert "no room for reasoning" in said
    assert "model.template_args.enable_thinking" in said


def test_the_examples_of_one_dialogue_are_held_out_together(shown):
    path = chats(*([Q | {"content": f"d{number}"}, A, Q, A] for number in range(6)))
    held_out = shown(path, f"model.chat_template={REWRITES}", "eval.size=3", "--eval")
    kept = shown(path, f"model.chat_template={REWRITES}", "eval.size=3")
    assert (len(held_out), len(kept)) == (4, 8)
    assert not {text[:8] for text in held_out} & {text[:8] for text in kept}


def test_the_work_on_a_dialogue_grows_with_the_turns_that_are_kept(world, monkeypatch):
    rendered, render = [], Template._render
    monkeypatch.setattr(
        Template,
        "_render",
        lambda self, chat, *rest, **more: rendered.append(len(chat)) or render(self, chat, *rest, **more),
    )

    def work(exchanges, max_length):
        rendered.clear()
        example, said = tokens(
            world, chats([Q, A] * exchanges), f"model.chat_template={TURNS}{OPENS}", f"data.max_length={max_length}"
        )
        assert sum(label >= 0 for label in example["labels"]) == 2 * min(exchanges, max_length // 21)
        return sum(rendered), said

    assert work(400, 10_000)[0] < 2.2 * work(200, 10_000)[0]
    messages, said = work(1000, 210)
    assert messages < 5 * 2000
    assert "990 of 1,000 responses" in said
    assert "data.max_length=21000 keeps" in said


def test_a_long_dialogue_under_a_template_that_numbers_its_turns(shown):
    template = (
        TURNS.replace("m.role }}", "loop.index }}") + "{{ '[%d]' % (messages | length + 1) if add_generation_prompt }}"
    )
    expected = "".join(f"[{number}]Q</s>[{number + 1}]⟦A</s>⟧" for number in range(1, 80, 2))
    assert shown(chats([Q, A] * 40), f"model.chat_template={template}") == [expected]


@pytest.mark.parametrize(
    ("template", "messages", "told"),
    [
        ("{% for m in messages %}", [Q, A], "not valid Jinja, on its line 1"),
        ("{{ 1 / 0 }}", [Q, A], "fails even on one question and its answer: ZeroDivisionError"),
        ("{{ place | tojson }}" + TURNS, [Q, A], "It reads place, which model.template_args.NAME sets"),
        ("{{ raise_exception('Give a city') if not city }}" + TURNS, [Q, A], "needs the variable city"),
        (
            "{{ raise_exception('No') if messages[1] and messages[1].role == 'user' }}" + TURNS,
            [Q, Q, A],
            "messages 1 and 2 are both the user's",
        ),
        ("plain", [Q, A | {"tool_calls": [{"name": "f"}]}], "has no form for tool calls"),
        (
            TURNS.replace("messages", "messages[-2:]") + OPENS,
            [Q | {"content": "a"}, Q, Q, A],
            "leaves out message 1 (user)",
        ),
        (
            TURNS.replace("m.content", "m.content[:8]") + OPENS,
            [Q, A | {"content": "one two three"}],
            "does not write whole",
        ),
    ],
)
def test_refusals_name_the_cause(template, messages, told, world):
    assert told in refused("data", *world.basics, f"data.path={chats(messages)}", f"model.chat_template={template}")


def test_plan_rejects_a_template_that_does_not_exist(world):
    assert "is not a file or a template" in refused("plan", *world.basics, "model.chat_template=qwen")


def test_the_sweep_passes_the_cases_templates_and_its_reference_finds_a_wrong_mark(tmp_path):
    source = (Path(__file__).parent / "fixtures/data_cases/tool-result-trained/template.jinja").read_text()
    tokenizer = templates.tokenizer_for(source)
    for row in templates.DIALOGUES.values():
        assert templates.judge(row, tokenizer, tmp_path)[0].startswith("right")
    row = templates.DIALOGUES["one exchange"]
    (right,), _ = templates.prepared(row, tokenizer, tmp_path)
    ids, start = right["input_ids"], right["labels"].count(-100)
    for first, last in ((start - 1, len(ids)), (start + 1, len(ids)), (start, len(ids) - 1), (1, len(ids))):
        wrong = right | {"labels": [token if first <= at < last else -100 for at, token in enumerate(ids)]}
        assert list(template_reference.faults(row, [wrong], "", tokenizer))
