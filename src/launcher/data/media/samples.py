"""Made-up prompts with made-up images and recordings, as we lay them out and as stock transformers does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from launcher.data.chat.layout import Templated
from launcher.data.chat.template import with_fixed_date
from launcher.data.dialogue import Message, Unanswered
from launcher.data.encode import Encoder
from launcher.data.examples import Tokens
from launcher.data.media import audio, images
from launcher.data.media.items import MARKER, Attachment, Media
from launcher.data.media.processing import sampling_rate
from launcher.errors import Refusal, first_line

_QUESTION = "Look and listen well. What do you find here, from its start to its end?"
_SIZES = {"image": ((64, 480), (150, 60)), "audio": ((16_000,), (9_000,))}


class Sample(NamedTuple):
    """A prompt, and the media of its messages in order."""

    messages: list[Message]
    media: list[Media]

    def tokens(self, encoder: Encoder) -> Tokens:
        return encoder.prompt_with(Unanswered(self.messages), self.media)

    def stock_inputs(self, encoder: Encoder) -> dict[str, Any]:
        """From the processor alone, as at inference."""
        processing, chat = encoder.processing, encoder.chat
        assert processing and isinstance(chat, Templated)
        decoded, written = map(processing.decode, self.media), chat.dialect.form.write(self.messages)
        for message in written:
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            for part in message["content"]:
                part |= {} if part["type"] == "text" else {part["type"]: next(decoded)}
        template = with_fixed_date(chat.template.tokenizer.get_chat_template())
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(processing.processor.apply_chat_template(written, template, **options, **chat.template.arguments))


def asking_about(media: Sequence[Media], question: str = _QUESTION) -> Sample:
    message = Message("user", MARKER * len(media) + question, media=tuple(Attachment(each.kind) for each in media))
    return Sample([message], list(media))


def short_sample(kinds: Sequence[Any]) -> Sample:
    return asking_about([Media(kind, _SIZES[kind][0]) for kind in kinds])


def processor_inputs(processor: Any, kinds: Sequence[Any], text: str) -> dict[str, Any]:
    """What a stock processor makes of `short_sample`, whose prompt is that text."""
    given: dict[str, Any] = {}
    for media in short_sample(kinds).media:
        if media.kind == "image":
            given["images"] = [images.made_up(media.size)]
        else:
            given |= {"audio": [audio.made_up(media.size)], "sampling_rate": sampling_rate(processor)}
    if text.startswith(processor.tokenizer.bos_token or "\0"):  # as `apply_chat_template` has it
        given["add_special_tokens"] = False
    return dict(processor(text=[text], return_tensors="pt", **given))


def samples(kinds: Sequence[Any]) -> list[Sample]:
    """One of each kind; text alone; and two turns, with others of another size in the middle of the second.

    Its first turn has only an image, as some processors take one recording in a dialogue.
    """
    opening = short_sample([kind for kind in kinds if kind == "image"])
    later = asking_about([Media(kind, _SIZES[kind][1]) for kind in kinds], "\nand this?")
    second_turn = Message("user", "Now\n" + later.messages[0].content, media=later.messages[0].media)
    two_turns = Sample([*opening.messages, Message("assistant", "Much."), second_turn], opening.media + later.media)
    return [short_sample(kinds), asking_about([]), two_turns]


def prove_tokens(encoder: Encoder) -> None:
    """Refuses unless our prompts are the processor's own, token for token."""
    assert encoder.processing
    model = encoder.processing.spec.model
    problem = f"{model.name} cannot be trained on {' and '.join(model.media)}"
    for sample in samples(model.media):
        ours = sample.tokens(encoder).ids
        try:
            theirs = sample.stock_inputs(encoder)["input_ids"][0].numpy()
        except Exception as error:  # each processor has its own
            raise Refusal(f"{problem}: its processor fails on a dialogue: {first_line(error)}") from None
        if not np.array_equal(ours, theirs):
            shared = min(len(ours), len(theirs))
            at = int(np.argmin([*(ours[:shared] == theirs[:shared]), False]))
            found, wanted = (encoder.processing.tokenizer.decode(each[at : at + 4]) for each in (ours, theirs))
            raise Refusal(f"{problem}: its processor gives {wanted!r} where a trained prompt would have {found!r}.")
