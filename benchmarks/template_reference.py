"""Whether examples train what a dialogue says, judged with transformers alone: nothing of the launcher is imported.

Every piece of a dialogue has a word of its own, such as `answer1word`, by which it is found in the decoded tokens.
"""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from itertools import chain, groupby, product
from typing import Any

Row = dict[str, Any]
_WORD = re.compile(r"[a-z]+\d+word")
_BESIDE_CALLS = ("", "no field", "null", "always no field", "always null")
"""What a calling turn's content is where it has no text, or always."""
_TOLD = {
    "thought": "reasoning",
    "beside": "beside a tool call",
    "described": "definitions of the tools",
}


def _words(value: Any) -> list[str]:
    return _WORD.findall(json.dumps(value).replace("\\n", " "))


def _spellings(messages: list[Row], tools: Any) -> Iterator[tuple[list[Row], Any]]:
    """The ways in which a server might hand the same dialogue to a template."""
    text = json.dumps(messages)
    has_calls, has_reasoning = "tool_calls" in text, "thought" in text
    either = False, True
    choices = product(
        (
            (),
            ("user", "assistant", "system", "tool"),
            ("user", "assistant"),
            ("user", "assistant", "system"),
            ("user",),
        ),
        (False, True) if messages[0]["role"] == "system" else (False,),
        ("as it is", "reasoning_content", "thinking", "reasoning", "part") if has_reasoning else ("as it is",),
        product(either, either, _BESIDE_CALLS, either) if has_calls else [(False, False, "", False)],
        ("tool", "ipython", "observation", "function") if has_calls else ("tool",),
    )
    for in_parts, fold, place, (as_text, flat, beside, named), tool_role in choices:
        chat = json.loads(text)
        if fold:
            system, asked, *rest = chat
            chat = [asked | {"content": f"{system['content']}\n\n{asked['content']}"}, *rest]
        for message in chat:
            message.pop("weight", None)
            message["content"], thought = message["content"] or "", None
            if place != "as it is":
                thought = message.pop("reasoning_content", None)
                if inline := re.match(r"<think>\n(.*)\n</think>\n\n", message["content"]):
                    thought, message["content"] = inline[1], message["content"][inline.end() :]
            if thought and place == "part":
                said = {"type": "text", "text": message["content"]}
                message["content"] = [{"type": "thinking", "thinking": thought}, said]
            elif message["role"] in in_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            message |= {place: thought} if thought and place != "part" else {}
            for call in message.get("tool_calls", ()):
                arguments = call["function"]["arguments"]
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                call["function"]["arguments"] = json.dumps(arguments) if as_text else arguments
                if flat:
                    call |= call.pop("function")
                    del call["type"]
            if "tool_calls" in message and beside and (message["content"] == "" or beside.startswith("always")):
                message["content"] = None
                message["keeps_null"] = beside.endswith("null")
            if message["role"] == "tool":
                message |= {"role": tool_role} | ({"name": "function1word"} if named else {})
        yield chat, [tool["function"] for tool in tools] if tools and flat else tools


@cache
def _on_new_years_day(source: str) -> str:
    for call, written in re.findall(r"""(strftime_now\(\s*("[^"]*"|'[^']*')\s*\))""", source):
        source = source.replace(call, datetime(2025, 1, 1).strftime(written))
    return source


def _render(tokenizer: Any, chat: list[Row], tools: Any, prompt: bool) -> str | None:
    source = _on_new_years_day(tokenizer.chat_template)
    # transformers removes a null content from `messages`, which other servers hand on as it is.
    if keeps_null := any(message.get("keeps_null") for message in chat):
        source = "{% set messages = as_sent %}\n" + source
    options = {"tokenize": False, "add_generation_prompt": prompt, "as_sent": chat if keeps_null else None}
    try:
        return tokenizer.apply_chat_template(chat, tools=tools, chat_template=source, **options)
    except Exception:
        return None


def _runs(example: Row) -> Iterator[tuple[list[int], list[int]]]:
    """Each run of trained tokens, behind all that comes before it."""
    at = 0
    for is_trained, run in groupby(example["labels"], lambda label: label >= 0):
        tokens = list(run)
        if is_trained:
            yield example["input_ids"][:at], tokens
        at += len(tokens)


def faults(row: Row, examples: list[Row], notices: str, tokenizer: Any) -> Iterator[str]:
    messages = row["messages"]
    turns = [at for at, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight", 1)]
    runs = [run for example in examples for run in _runs(example)]
    if len(runs) != len(turns):
        yield f"{len(runs)} runs of tokens are trained for {len(turns)} turns"
        return
    for turn, (before, target) in zip(turns, runs, strict=True):
        yield from (f"turn {turn}: {fault}" for fault in _turn_faults(row, turn, before, target, tokenizer))
    seen = " ".join(tokenizer.decode(example["input_ids"]) for example in examples)
    trained = " ".join(tokenizer.decode(target) for _, target in runs)
    to_train = {word for turn in turns for word in _words(messages[turn])}
    for word in _words(row):
        told = _TOLD.get(re.sub(r"\d+word", "", word))
        if word not in (trained if word in to_train else seen) and not (told and told in notices):
            yield f"{word} is lost, and nothing says so"


def _turn_faults(row: Row, turn: int, before: list[int], target: list[int], tokenizer: Any) -> Iterator[str]:
    messages, prompt, text = row["messages"], tokenizer.decode(before), tokenizer.decode(target)
    given = (
        (chat, tools)
        for chat, tools in _spellings(messages[: turn + 1], row.get("tools"))
        if _render(tokenizer, chat[:-1], tools, prompt=True) in (prompt, tokenizer.bos_token + prompt)
    )
    if (first := next(given, None)) is None:
        yield f"it follows {prompt[-200:]!r}, which is not its inference prompt"
        return
    typed = [word for each in messages[:turn] for word in re.findall(r"</s>", each["content"] or "")]
    tokens = tokenizer(prompt, add_special_tokens=False)["input_ids"]
    if before.count(tokenizer.eos_token_id) != tokens.count(tokenizer.eos_token_id) - len(typed):
        yield "a special token that the user typed has not stayed text"
    if turn <= 2 and not typed and before != tokens:
        yield "the prompt's tokens are not those at inference"
    own = _words(messages[turn])
    if foreign := set(_WORD.findall(text)) - set(own):
        yield f"it trains {sorted(foreign)}"
    if '\\"' in text or "'type'" in text or "{'" in text:
        yield f"its arguments or parts are not written as they should be: {text!r}"
    if target[-1] not in tokenizer.added_tokens_decoder:
        yield f"it has no end token: {text!r}"
    whole = prompt.rpartition(_WORD.findall(prompt)[-1])[2] + text
    if whole.count("<think>") > max(whole.count("</think>"), 1) or ("<think>" in whole and "</think>" not in whole):
        yield f"its reasoning is opened and not closed: {whole!r}"
    if not (present := _WORD.findall(text)):
        yield f"none of its words is trained: {text!r}"
        return
    closing = text.rpartition(present[-1])[2]
    if re.search(
        r"(assistant|user|system|model|chatbot|start)\W*.", closing.replace(tokenizer.decode(target[-1:]), ""), re.I
    ):
        yield f"it runs on into the next turn: {text!r}"
    if not any(_is_the_templates(text, prompt, chat, tools, tokenizer) for chat, tools in chain([first], given)):
        yield f"the template does not write it so: {text!r}"


def _is_the_templates(text: str, prompt: str, chat: list[Row], tools: Any, tokenizer: Any) -> bool:
    """But for the end token, and for reasoning that the template has no place for."""
    last = tokenizer.decode(tokenizer(text, add_special_tokens=False)["input_ids"][-1:])
    body = text.removesuffix(last).rstrip()
    finished = _render(tokenizer, chat, tools, prompt=False) or ""
    if finished.startswith(prompt + body):
        return True
    differs = not finished.startswith(prompt)
    if "thought" in body or prompt.rstrip().endswith("think>") or differs:
        answer = re.split(r"</[\w:]*think\w*>|<channel\|>|<\|END_THINKING\|>", body)[-1].strip()
        return answer in finished
    return "thought" in json.dumps(chat[-1]) and "thought" not in body and _WORD.findall(body)[-1] in finished
