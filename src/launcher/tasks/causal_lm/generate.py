"""Prompting a run's model the way that it was trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from launcher.data.encode import Encoder
from launcher.data.media.collating import MediaCollator
from launcher.data.media.files import digest_of, read_file
from launcher.data.media.items import NOUNS, Attachment, Media, Place, Unreadable, in_order
from launcher.data.media.samples import asking_about
from launcher.errors import Refusal
from launcher.models.towers import media_of
from launcher.models.with_loss import to_device
from launcher.plan.schema import Plan
from launcher.results.configs import generation_config
from launcher.run.folder import RunFolder
from launcher.tasks.causal_lm.export import trained_model
from launcher.tasks.inputs import find_corpus


def _device_for(plan: Plan) -> torch.device:
    """The first card, if the merged model fits on it."""
    needed = 1.2 * plan.model.parameters * (4 if plan.precision == "fp32" else 2)
    return torch.device("cuda" if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > needed else "cpu")


def _inputs(encoder: Encoder, prompt: str, as_dialogue: bool, media: list[Media], model: Any) -> dict[str, Any]:
    if not (encoder.processing and media):
        ids = torch.tensor([encoder.prompt(prompt, as_dialogue)])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    sequence = asking_about(media, prompt).tokens(encoder)
    return MediaCollator(encoder.processing, model, packed=False)([sequence])["inputs"]


def _checked(encoder: Encoder, attachments: Sequence[Attachment]) -> list[Media]:
    if not (encoder.processing and attachments):
        return []
    media = []
    for kind, path in attachments:
        try:
            content = read_file(path)
            size = encoder.processing.measure(kind, content)
            encoder.processing.span(kind, size)
        except Unreadable as error:
            raise Refusal(f"the {NOUNS[kind]} {path} {error.args[0]}.") from None
        media.append(Media(kind, size, digest_of(content), Place(path)))
    return media


def generate(
    folder: RunFolder,
    plan: Plan,
    checkpoint: Path | None,
    prompts: list[str],
    max_tokens: int,
    temperature: float,
    attachments: Sequence[Attachment] = (),
) -> list[str]:
    """Without a checkpoint, the base model's. A run on text can be shown what its base takes."""
    kinds = in_order({*plan.spec.model.media, *(each.kind for each in attachments)})
    trained, device = trained_model(folder, plan, checkpoint, whole=bool(kinds)), _device_for(plan)
    if lacking := set(kinds) - set(media_of(trained.blueprint.config)):
        raise Refusal(f"{plan.spec.model.name} has no tower for {lacking.pop()}.")
    tokenizer = trained.blueprint.tokenizer
    encoder = Encoder(tokenizer, plan.spec.replace({"model.media": kinds}))
    media = _checked(encoder, attachments)
    model = trained.in_memory().to(device)
    model.generation_config = generation_config(trained.blueprint)
    as_dialogue = plan.data.has_dialogues if plan.data else find_corpus(plan).has_dialogues
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    texts = []
    for prompt in prompts:
        inputs = to_device(_inputs(encoder, prompt, as_dialogue, media, model), device)
        with torch.autocast(device.type, model.dtype, enabled=bool(media) and model.dtype != torch.float32):
            output = model.generate(
                **inputs, max_new_tokens=max_tokens, pad_token_id=tokenizer.eos_token_id, **sampling
            )
        texts.append(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return texts
