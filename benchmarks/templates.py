"""Dialogues of each kind under each chat template in a folder, checked against `template_reference`."""

import argparse
import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.template_reference import Row, faults
from launcher.check.report import markdown
from launcher.data.facts import prepare_data
from launcher.errors import Refusal
from launcher.spec.schema import Spec

OUTCOMES = ("right", "right, with a notice", "dropped or refused", "wrong")
# What a template's own tokenizer would have as added tokens.
_CONTROL = re.compile(
    r"""<[|｜][^\s<>'"]+>|<\w+\|>|</?s>|</?assistant>|<(?:start|end|begin|beginning)_?of\w+>|<seed:[be]os>"""
    r"|<SPECIAL_\d+>|\[/?[A-Z_]{4,}\]|\[e~\[|\]~!?b[\]\[]"
)
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def _asks(number: int, words: str = "") -> Row:
    return {"role": "user", "content": f"Is it question{number}word{words}?"}


def _answers(number: int, **fields: Any) -> Row:
    return {"role": "assistant", "content": f"It is answer{number}word."} | fields


def _thinks(number: int) -> Row:
    return _answers(number, content=f"<think>\nSo thought{number}word.\n</think>\n\nIt is answer{number}word.")


def _calls(count: int = 1, as_text: bool = False, result: str = "", **fields: Any) -> list[Row]:
    calls, results = [], []
    for number in range(1, count + 1):
        arguments = {"key1word": f"value{number}word"}
        function = {"name": "function1word", "arguments": json.dumps(arguments) if as_text else arguments}
        calls.append({"id": f"call0000{number}", "type": "function", "function": function})
        found = json.dumps({"found": f"result{number}word{result}"})
        results.append({"role": "tool", "tool_call_id": f"call0000{number}", "content": found})
    return [{"role": "assistant", "content": None, "tool_calls": calls} | fields, *results]


def _with_tools(*messages: Row) -> Row:
    parameters = {"type": "object", "properties": {"key1word": {"type": "string", "description": "A key."}}}
    function = {
        "name": "function1word",
        "description": "Is described1word.",
        "parameters": parameters | {"required": ["key1word"]},
    }
    return {"messages": list(messages), "tools": [{"type": "function", "function": function}]}


def _chat(*messages: Row) -> Row:
    return {"messages": list(messages)}


DIALOGUES = {
    "one exchange": _chat(_asks(1), _answers(1)),
    "system prompt, three exchanges": _chat(
        {"role": "system", "content": "Be system1word."}, *(turn(n) for n in (1, 2, 3) for turn in (_asks, _answers))
    ),
    "30 exchanges": _chat(*(turn(n) for n in range(30) for turn in (_asks, _answers))),
    "a turn with weight 0": _chat(_asks(1), _answers(1, weight=0), _asks(2), _answers(2)),
    "an indented answer": _chat(_asks(1), _answers(1, content="\n    return answer1word")),
    "a special token typed": _chat(_asks(1, " or </s> here"), _answers(1)),
    "reasoning in a field": _chat(
        *(turn for n in (1, 2) for turn in (_asks(n), _answers(n, reasoning_content=f"So thought{n}word.")))
    ),
    "reasoning in tags": _chat(_asks(1), _thinks(1), _asks(2), _thinks(2)),
    "a call": _with_tools(_asks(1), *_calls(), _answers(1), _asks(2), _answers(2)),
    "a call with arguments as text": _with_tools(_asks(1), *_calls(as_text=True, result=" </s>"), _answers(1)),
    "two calls beside text": _with_tools(_asks(1), *_calls(2, content="Wait, beside1word."), _answers(1)),
    "a call with reasoning": _with_tools(
        _asks(1), *_calls(reasoning_content="So thought1word."), _answers(1, reasoning_content="So thought2word.")
    ),
}


def tokenizer_for(template: str) -> Any:
    """Bytes, the merges of white space that make boundaries hard, and the template's control tokens."""
    merges = [("Ċ", "Ċ"), ("Ċ", "Ġ"), ("Ġ", "Ġ"), ("Ġ", "I")]
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    tokenizer.add_tokens(sorted(set(_CONTROL.findall(template))), special_tokens=True)
    tokenizer.add_tokens([tag for tag in _TAGS if tag in template])
    tokenizer.chat_template = template
    return tokenizer


def prepared(row: Row, tokenizer: Any, folder: Path) -> tuple[list[Row], str]:
    """The examples, and the notices."""
    (folder / "config.json").write_text("{}")
    (folder / "row.jsonl").write_text(json.dumps(row))
    settings = {"data.path": str(folder / "row.jsonl"), "data.max_length": 100_000, "hardware.cache_dir": str(folder)}
    spec = Spec().replace(
        settings | {"model.name": str(folder), "eval.size": 0, "train.steps": 1, "train.global_batch_size": 1}
    )
    data, corpus = prepare_data(spec, tokenizer)
    examples = [
        {"input_ids": tokens.ids.tolist(), "labels": tokens.labels().tolist()}
        for example in corpus.train
        for tokens in example.sequences
    ]
    return examples, " ".join(data.notices)


def judge(row: Row, tokenizer: Any, folder: Path) -> tuple[str, str]:
    """One of `OUTCOMES`, and why."""
    try:
        examples, notices = prepared(row, tokenizer, folder)
    except Refusal as refusal:
        return "dropped or refused", " ".join(str(refusal).replace(f"{folder}/", "").split())
    if found := list(faults(row, examples, notices, tokenizer)):
        return "wrong", "; ".join(found)
    changes = re.findall(r"In 1 row, (?!the template writes a turn differently)(.*?) \(first", notices)
    return ("right, with a notice", "; ".join(changes)) if changes else ("right", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for *.jinja")
    parser.add_argument("--show", nargs="*", default=["wrong"], choices=OUTCOMES, help="the outcomes to list")
    options = parser.parse_args()
    templates = {path.read_text(encoding="utf-8"): path for path in sorted(options.folder.rglob("*.jinja"))}
    if not templates:
        parser.error(f"there is no *.jinja under {options.folder}")
    counts: Counter[tuple[str, str]] = Counter()
    for template, path in templates.items():
        tokenizer = tokenizer_for(template)
        with tempfile.TemporaryDirectory() as folder:
            for kind, row in DIALOGUES.items():
                outcome, why = judge(row, tokenizer, Path(folder))
                counts.update([(kind, outcome), ("all", outcome)])
                if outcome in options.show:
                    print(f"{path.relative_to(options.folder)} | {kind} | {outcome} | {why}", flush=True)
    print(f"\n{len(templates)} different templates\n")
    print(
        markdown(
            ["dialogue", *OUTCOMES],
            [(kind, *(f"{counts[kind, each]:,}" for each in OUTCOMES)) for kind in (*DIALOGUES, "all")],
        )
    )
    return int(counts["all", "wrong"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
