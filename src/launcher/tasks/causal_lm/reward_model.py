"""A reward model among `rl.reward`. It is loaded as a run that starts from it would be, and stays on the device."""

from collections.abc import Callable

import torch

from launcher.data.batch import collate
from launcher.data.dialogue import Message
from launcher.data.encode import Encoder
from launcher.errors import Refusal
from launcher.models import hub
from launcher.models.blocks import find_blocks
from launcher.models.config import find_config
from launcher.models.family import with_family
from launcher.models.loading.load import empty_model
from launcher.models.loading.place import Placement
from launcher.models.stored_formats import kept_format, quantized_as
from launcher.models.tokenizer import load_tokenizer, stop_tokens
from launcher.models.with_loss import to_device
from launcher.rewards.client import is_model, reward_names
from launcher.rewards.messages import Chat
from launcher.spec.run_as_model import adapter_and_base, run_folder, saved_keys
from launcher.spec.schema import Spec
from launcher.tasks import kind_of
from launcher.tasks.causal_lm import starting_point
from launcher.tasks.encoder import stock
from launcher.tasks.encoder.reward import EncoderReward
from launcher.transforms import Transforms
from launcher.transforms.base import Settings

_NO_LIMIT = 2**24


def reward_specs(spec: Spec) -> dict[str, Spec]:
    """For each reward model by its name, a recipe that starts from it."""
    specs = {}
    for name, entry in reward_names(spec).items():
        if is_model(entry):
            run, adapter = run_folder(entry), adapter_and_base(entry)
            trained = saved_keys(run) if run else {}
            if trained.get("model", {}).get("media"):
                raise Refusal(
                    f"rl.reward names {entry}, which was trained on images or audio, and would get only text.",
                    "Call it from a function of your own, which gets the row's paths.",
                )
            model = {"name": entry, "trust_remote_code": spec.model.trust_remote_code} | adapter
            model["template_args"] = trained.get("model", {}).get("template_args", {})
            method = trained["method"] if adapter else "full"
            keys = {"objective": "reward", "method": method, "model": model, "data.max_length": _NO_LIMIT}
            own = with_family(Spec().replace(keys))
            specs[name] = kind_of(own).resolve(own, fetch=False)
    return specs


def resident_bytes(spec: Spec, width: int) -> int:
    """At most: a quantised one takes less."""
    if spec.has_plain_inputs:
        return sum(each.numel() for each in stock.empty(spec, classes=()).parameters()) * width
    config = find_config(spec.model.name or "", spec.model.revision, spec.model.trust_remote_code)[0]
    return int(empty_model(config, spec.model.trust_remote_code).num_parameters()) * width


def check_all(spec: Spec) -> None:
    for each in reward_specs(spec).values():
        hub.snapshot(each.model.name or "", each.model.revision, weights=True)
        if not (stock.gives_one_score(each) if each.has_plain_inputs else starting_point.has_trained_head(each)):
            raise Refusal(
                f"rl.reward names {each.model.adapter or each.model.name}, which has no head that gives a score.",
                "Train one with objective=reward.",
            )


def load(spec: Spec, device: torch.device, dtype: torch.dtype) -> Callable[[Chat], float]:
    return (EncoderReward if spec.has_plain_inputs else RewardModel)(spec, device, dtype)


class RewardModel:
    """Call it on a rollout's messages. It lays them out with its own tokenizer and template, one rollout at a time."""

    def __init__(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> None:
        from launcher.tasks.causal_lm.build import build_language_model, mapped_loader

        tokenizer, self.device = load_tokenizer(spec.model), device
        self.encoder = Encoder(tokenizer, spec, stop_tokens(spec.model, tokenizer))
        self.model = build_language_model(spec, mapped_loader(spec, dtype), len(tokenizer), False, False, weights=True)
        config = find_config(spec.model.name or "", spec.model.revision, spec.model.trust_remote_code)[0]
        transforms = Transforms(Settings(device, dtype, quantized=quantized_as(spec, kept_format(spec, config))))
        transforms.apply(self.model)
        placement = Placement(device, dtype, dtype, transforms.convert)
        placement.apply(self.model, list(find_blocks(self.model).values()), lambda *_: None)
        self.model.requires_grad_(False).eval()

    @torch.no_grad()
    def __call__(self, chat: Chat) -> float:
        sequence = self.encoder.scored_dialogue([Message(each["role"], each["content"]) for each in chat])
        batch = collate([sequence], packed=False)
        batch["positions"] += 1  # it reads the masked token itself
        return float(self.model.scores(to_device(batch, self.device)))
