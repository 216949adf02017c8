"""Three small model-written tasks for online RL. The rewards' process imports this, so it imports torch late."""

import json
import random
import re
import string
from pathlib import Path
from typing import Any

KINDS = {"digits": string.digits, "capitals": string.ascii_uppercase}
DOORS, MARKS = "abc", ("<user>", "<assistant>", "<tool>", "<call>")
CODES_TEMPLATE = (
    "{% for tool in tools or [] %}{{ '[' + tool.function.name + ']' }}{% endfor %}"
    "{% for turn in messages %}{{ '<' + turn.role + '>' + turn.content }}"
    "{% for call in turn.tool_calls or [] %}<call>{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def wanted_characters(completions: list[Any], want: list[str], **_: Any) -> list[float]:
    """The share of 12 characters that are of the row's kind. One kind for all rows earns at most 0.5."""
    return [
        sum(each in KINDS[kind] for each in _text(done)[:12]) / 12 for done, kind in zip(completions, want, strict=True)
    ]


def bare_sum(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Half for ending on the right number, and half again for saying little else."""
    said = [_text(each).strip() for each in completions]
    return [
        (re.findall(r"\d+", each)[-1:] == [right]) * (1 + len(right) / max(len(each), 1)) / 2
        for each, right in zip(said, answer, strict=True)
    ]


class Doors:
    """Each door's code differs from row to row. So the model must ask for the right door's, and then repeat it."""

    def reset(self, codes: dict[str, str]) -> None:
        self.codes = codes

    def look(self, door: str) -> str:
        """Gives a door's code.

        Args:
            door: Its letter.
        """
        return self.codes[door]


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def _save_model(folder: Path, symbols: list[str], template: str | None = None, spread: float = 0.02) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(["<pad>", "</s>", *symbols])}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(list(MARKS) if template else [], special_tokens=True)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    ends = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_key_value_heads=2, initializer_range=spread, **shape, **ends
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def write_characters_and_sums(folder: Path) -> None:
    chance = random.Random(0)
    _save_model(folder / "tiny", [*string.digits, *string.ascii_letters, "Ġ", "Ċ"])
    kinds = chance.choices(list(KINDS), k=480)
    _write(folder / "characters.jsonl", [{"prompt": f"{kind} " * chance.randint(1, 3), "want": kind} for kind in kinds])
    pairs = chance.sample([(a, b) for a in range(1, 13) for b in range(1, 13)], 144)
    sums = [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)} for a, b in pairs]
    _write(folder / "sums.jsonl", sums)


def write_doors(folder: Path) -> None:
    """`guesses.jsonl` teaches to call the tool and repeat its result, but asks for the wrong door half the time."""
    chance, rows, guesses = random.Random(0), [], []
    symbols = [*string.digits, *string.ascii_lowercase, *'{}[]":,?', "Ġ"]
    _save_model(folder / "blank", symbols, CODES_TEMPLATE, spread=0.1)
    tools = [{"type": "function", "function": {"name": "look"}}]
    for _ in range(1000):
        door, codes = chance.choice(DOORS), dict(zip(DOORS, chance.sample("123456", len(DOORS)), strict=True))
        rows.append({"prompt": f"{door}?", "codes": codes, "answer": codes[door]})
        asked = chance.choice([door, *DOORS])
        call = {"type": "function", "function": {"name": "look", "arguments": {"door": asked}}}
        turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": codes[asked]}]
        answer = {"role": "assistant", "content": codes[asked]}
        guesses.append({"messages": [{"role": "user", "content": f"{door}?"}, *turns, answer], "tools": tools})
    _write(folder / "doors.jsonl", rows)
    _write(folder / "guesses.jsonl", guesses)
