"""The tokenizer with the recipe's template and tokens applied."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from launcher import shipped
from launcher.errors import Refusal, first_line
from launcher.models import hub
from launcher.spec.schema import Model

ALPACA_INPUT = "\n\n### Input:\n"
"""The heading of a row's input, in the templates that mention it."""
_BOS = "{{- bos_token }}"
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")


def byte_tokenizer() -> Any:
    """One token for each byte, for models with random weights."""
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id


def _start_of_plain_text(tokenizer: Any) -> str:
    """What a template must open with to get the tokens of a plain text, which is what Alpaca's prompts are."""
    if not adds_bos(tokenizer):
        return ""
    # SentencePiece puts a space before a text's first word, and not before a word that follows a special token.
    spaced = tokenizer(f"{tokenizer.bos_token} Below", add_special_tokens=False)["input_ids"]
    return "{{- bos_token + ' ' }}" if spaced == tokenizer("Below")["input_ids"] else _BOS


def _template(choice: str) -> str | None:
    if choice == "none":
        return None
    if "{{" in choice or "{%" in choice:
        return choice
    path = shipped.CONF / "chat_templates" / f"{choice}.jinja"
    if not path.is_file():
        raise Refusal(f"the chat template {choice} is gone.", "Put it back, or name another with model.chat_template.")
    return path.read_text(encoding="utf-8")


def _folder(model: Model) -> Path:
    if model.adapter:
        folder = hub.snapshot(model.adapter, None, weights=True, marker="adapter_config.json")
        if (folder / "tokenizer_config.json").is_file():  # it may have tokens and a template that the base lacks
            return folder
    return hub.snapshot(model.name or "", model.revision, weights=False)


def _replace_special_tokens(tokenizer: Any, model: Model, vocabulary: dict[str, int]) -> None:
    starts_texts = adds_bos(tokenizer)
    for role in ("bos_token", "unk_token"):
        token = getattr(model, role)
        if token is None or token == getattr(tokenizer, role):
            continue
        if token not in vocabulary:
            raise Refusal(
                f"model.{role}={token} is not in the vocabulary.", "Choose one that is, or list it in model.add_tokens."
            )
        tokenizer.add_special_tokens({role: AddedToken(token, normalized=False)})
    if starts_texts and not adds_bos(tokenizer):  # it would go on adding the token that it was saved with
        tokenizer.add_bos_token = True


def load_tokenizer(model: Model, saved: Path | None = None) -> Any:
    """`saved` is a run's own copy."""
    folder = saved or _folder(model)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except Exception as error:
        raise Refusal(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise Refusal(f"{folder} has no tokenizer.json, which is needed to tell which tokens belong to a response.")
    if not tokenizer.chat_template and (processors := folder / "chat_template.json").is_file():
        tokenizer.chat_template = hub.read_entry(processors, "chat_template")
    if model.media and not saved:  # inference goes through the processor, whose template may be another
        from launcher.models.processor import processor_folder, stock_processor

        processor = stock_processor(processor_folder(model), model.trust_remote_code)
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    if model.add_tokens:
        tokenizer.add_tokens(list(model.add_tokens), special_tokens=True)
    if model.add_words:
        tokenizer.add_tokens([AddedToken(word, normalized=False) for word in model.add_words])
    vocabulary = tokenizer.get_vocab()
    _replace_special_tokens(tokenizer, model, vocabulary)
    if model.chat_template:
        tokenizer.chat_template = _template(model.chat_template)
    if model.chat_template and ALPACA_INPUT.strip() in str(tokenizer.chat_template):
        tokenizer.chat_template = tokenizer.chat_template.replace(_BOS, _start_of_plain_text(tokenizer))
    eos = model.eos_token or tokenizer.eos_token
    if model.chat_template == "chatml":
        eos = model.eos_token or CHATML_TOKENS[1]
        if not all(token in vocabulary for token in CHATML_TOKENS):
            raise Refusal(
                f"the chatml template needs tokens that {model.name} lacks.",
                f"Add 'model.add_tokens={','.join(CHATML_TOKENS)}', or use model.chat_template=plain.",
            )
    if eos not in vocabulary and (eos or model.family != "encoder"):
        raise Refusal(
            f"the end token {eos!r} is not in the vocabulary, so the model could not learn to stop.",
            "Set model.eos_token to one that is, or list it in model.add_tokens too.",
        )
    tokenizer.eos_token = eos
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def stop_tokens(model: Model, tokenizer: Any) -> list[str]:
    """The tokens at which generation ends, EOS first."""
    folder = hub.snapshot(model.name or "", model.revision, weights=False)
    file = next(path for path in (folder / "generation_config.json", folder / "config.json") if path.is_file())
    try:
        named = json.loads(file.read_bytes()).get("eos_token_id")
    except (ValueError, AttributeError) as error:
        raise Refusal(f"cannot read {file}: {first_line(error)}.") from None
    added = {index: token for token, index in tokenizer.get_added_vocab().items()}
    others = [added[index] for index in (named if isinstance(named, list) else [named]) if index in added]
    return list(dict.fromkeys([tokenizer.eos_token, *others]))
