"""Which fields of a row hold what: text, tokens, a dialogue, or a pair of dialogues."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from launcher.data.parsing.fields import normal, outermost, pick, quoted
from launcher.data.parsing.tokenised import TARGET_FIELDS
from launcher.data.rows import CONTINUES, Row
from launcher.errors import Refusal
from launcher.spec.schema import Source

_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "user", "human")
_RESPONSES = ("response", "completion", "output", "answer", "solution", "target", "assistant")
_EXPECTED = ("answer", "ground_truth", "expected", *_RESPONSES)
_CONTEXTS = ("input", "context")
_MESSAGES = ("messages", "conversations", "conversation", "utterances", "dialogue", "dialog", "turns", "chat")
_TEXTS = ("text", "content", "document")
_BESIDE_A_DIALOGUE = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "label": ("label", "kto_tag"),
}
_BESIDE_A_PROMPT = {"context": _CONTEXTS, "history": ("history",)}
_BESIDE_A_RESPONSE = {"reasoning": ("reasoning_content", "thinking")}


@dataclass(frozen=True)
class Columns:
    """Which of a row's fields hold its prompt, its response and so on. `detect` finds that from the first row."""

    name: str
    required: dict[str, str]
    """From each part, such as `prompt`, to the field that holds it."""
    optional: dict[str, str] = field(default_factory=dict)
    rivals: tuple[str, ...] = ()
    """Fields that could equally be the prompt or the response."""

    def __str__(self) -> str:
        shown = [name for part, name in self.fields.items() if part not in ("label", "completion", "unpreferred")]
        return f"{self.name} ({', '.join(shown)})"

    @property
    def fields(self) -> dict[str, str]:
        return self.required | self.optional

    def unused(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        used = {CONTINUES, *(outermost(names, name) for name in self.fields.values())}
        return [name for name in names if name not in used]


def _first(**parts: list[str]) -> dict[str, str]:
    return {part: found[0] for part, found in parts.items() if found}


def _with_optional(name: str, required: dict[str, str], names: list[str], source: Source) -> Columns:
    """Adds the fields that a row may have or lack."""
    usual: dict[str, tuple[str, ...]] = {}
    if "input_ids" in required:
        usual = {part: (part,) for part in ("attention_mask", *TARGET_FIELDS)}
    elif "messages" in required:
        usual = _BESIDE_A_DIALOGUE | {"completion": (*_RESPONSES, "chosen"), "unpreferred": ("rejected",)}
    elif "text" not in required:
        usual = _BESIDE_A_DIALOGUE | ({} if source.prompt_field or "prompt" not in required else _BESIDE_A_PROMPT)
        usual |= {"context": (source.context_field,)} if source.context_field else {}
        if "rejected" not in required:
            usual |= {"reasoning": (source.reasoning_field,)} if source.reasoning_field else _BESIDE_A_RESPONSE
        usual |= {"unpreferred": (source.rejected_field or "rejected",)} if name == "chosen responses" else {}
    taken = {outermost(names, each) for each in required.values()}
    free = [each for each in names if each not in taken]
    return Columns(
        name, required, _first(**{part: pick(free, None, tuple(map(normal, each))) for part, each in usual.items()})
    )


def match(names: Iterable[str], source: Source, pairs: bool) -> Columns | None:
    """The format that these field names make, if any. `pairs` asks for chosen and rejected responses."""
    ignored = set(map(normal, source.ignore_fields))
    names = [name for name in names if normal(name) not in ignored]

    def found(name: str, **parts: list[str]) -> Columns:
        return _with_optional(name, _first(**parts), names, source)

    chosen = pick(names, source.chosen_field, ["chosen", "preferred"])
    rejected = pick(names, source.rejected_field, ["rejected"])
    messages = pick(names, source.messages_field, _MESSAGES)
    texts = pick(names, source.text_field, _TEXTS)
    responses = pick(names, source.response_field, _RESPONSES)
    prompts = [name for name in pick(names, source.prompt_field, _PROMPTS) if name not in responses[:1]]
    if prompts and not source.prompt_field:
        contexts = [name for name in pick(names, None, _CONTEXTS) if name != prompts[0]]
        prompts = [name for name in prompts if name not in contexts[:1]]
    if (source.prompt_field and not prompts) or (source.messages_field and not messages):
        return None
    named = source.prompt_field or source.response_field or source.chosen_field
    asked = messages if source.messages_field else prompts or messages
    tokens = [] if named or source.messages_field else pick(names, None, ["input_ids"])

    if pairs:
        return found("chosen/rejected", prompt=asked, chosen=chosen, rejected=rejected) if chosen and rejected else None
    if source.text_field:
        return found("text", text=texts) if texts else None
    if tokens and pick(names, None, TARGET_FIELDS):  # they say what to train, which the text beside them does not
        return found("tokens", input_ids=tokens)
    if messages and not named:
        return found("chat", messages=messages)
    if asked and responses and not source.chosen_field:
        columns = found(
            "Alpaca" if normal(asked[0]) == "instruction" else "prompt/response", prompt=asked, response=responses
        )
        rivals = [name for some in (asked, responses) if len(some) > 1 for name in some]
        return Columns(columns.name, columns.required, columns.optional, tuple(rivals))
    if chosen and not source.response_field:
        return found("chosen responses", prompt=asked, response=chosen)
    if texts and not named:
        return found("text", text=texts)
    return found("tokens", input_ids=tokens) if tokens else None


def match_prompts(names: list[str], source: Source) -> Columns | None:
    """The same where the model answers itself. A field that would be the response holds the `expected` answer."""
    ignored = set(map(normal, source.ignore_fields))
    names = [name for name in names if normal(name) not in ignored]
    expected = pick(names, source.response_field, _EXPECTED)[:1]
    prompts = [name for name in pick(names, source.prompt_field or source.text_field, _PROMPTS) if name not in expected]
    messages = [] if source.prompt_field else pick(names, source.messages_field, _MESSAGES)
    if source.response_field and not expected:
        return None
    is_chat = source.messages_field or not prompts
    required = _first(messages=messages) if is_chat else _first(prompt=prompts)
    if not required:
        return None
    beside = _with_optional("prompts", required, names, source).optional
    optional = {part: name for part, name in beside.items() if part in ("system", "tools", "context", "history")}
    # A field named `prompt` is the one, as in TRL, whatever the row has beside it for its rewards.
    rivals = [name for name in prompts if name not in optional.values()] if "prompt" not in names else []
    if "prompt" in prompts and not source.messages_field:
        required, optional = {"prompt": "prompt"}, {part: each for part, each in optional.items() if each != "prompt"}
    return Columns("prompts", required, optional | _first(expected=expected), tuple(rivals if rivals[1:] else ()))


def detect(row: Row, source: Source, pairs: bool) -> Columns:
    found = match(row.fields, source, pairs)
    if found and found.rivals:
        raise Refusal(
            f"{row.where}: any of {quoted(found.rivals)} could be meant.",
            "Choose with data.prompt_field and data.response_field.",
        )
    if found:
        return found
    named = [f"data.{key}={value}" for key, value in source if key.endswith("_field") and value]
    wanted = f"do not match {' '.join(named)}" if named else f"make no {'preference' if pairs else 'known'} format"
    if pairs and not (source.chosen_field or pick(row.fields, None, ["chosen", "preferred"])):
        # The keys that name fields may be the recipe's own, and are not what is wrong.
        raise Refusal(
            f"{row.where}: this objective needs chosen and rejected responses, and the row has {quoted(row.fields)}.",
            "Use preference data, or objective=sft. If two of these fields hold them, name them with data.chosen_field "
            "and data.rejected_field.",
        )
    raise Refusal(
        f"{row.where}: the fields {quoted(row.fields)} {wanted}.",
        "Name them with data.prompt_field, data.chosen_field and data.rejected_field."
        if pairs
        else "Name them with data.prompt_field and data.response_field, or data.messages_field, or data.text_field.",
    )


def for_later_row(first: Columns, names: list[str], source: Source, pairs: bool) -> Columns:
    """A later row needs the first one's main fields, and may have optional ones that the first lacks."""
    own = match(names, source, pairs)
    if own and not own.rivals and own.required.keys() >= first.required.keys():
        used = set(map(normal, own.fields.values()))
        if all(normal(name) in used for name in first.required.values()):  # as when an instruction joins an input
            return own
    return _with_optional(first.name, first.required, names, source)
