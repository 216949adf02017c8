"""Distillation: the student learns a teacher's whole distribution at each token of an answer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from launcher.errors import Refusal
from launcher.objectives.base import Objective, Sampling
from launcher.objectives.grpo import Rl, check_sampling, sampled_logprobs
from launcher.settings import Expects, Positive, Section

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.data.examples import Example
    from launcher.objectives.base import Collate
    from launcher.tasks.causal_lm.model import LanguageModel

_SAMPLING_KEYS = ("max_tokens", "temperature", "engine", "max_logprob_gap")
_METHODS = {"auto": "full", "int8": "lora_int8", "nf4": "qlora"}


class Settings(Section):
    """The `distill.*` keys."""

    on_policy: Annotated[float, Field(ge=0, le=1), Expects("a number from 0 to 1")] = 0.0
    """The share of answers that the student samples itself, by the `rl.*` keys. At 1, rows need only prompts."""
    kl: Literal["auto", "forward", "reverse", "mixed"] = "auto"
    """`forward` is KL(teacher ‖ student). `auto`: that on the data's own answers, and `reverse` with samples."""
    mix: Annotated[float, Field(gt=0, lt=1), Expects("a number between 0 and 1")] = 0.5
    """Under `mixed`, the teacher's weight in a Jensen-Shannon divergence. Near 1, it acts as `reverse`."""
    temperature: Positive = 1.0
    """Both models' logits are divided by it."""
    teacher_precision: Literal["auto", "int8", "nf4"] = "auto"
    """How the teacher's weights are held. `auto`: in the run's precision, even under a quantised student."""


class Distill(Objective):
    """The divergence between the student and the teacher, as a mean over the answers' tokens."""

    sections: ClassVar = {"distill": Settings, "rl": Rl}
    has_teacher = True

    @property
    def settings(self) -> Settings:
        found: Settings = self.spec.get("distill")
        return found

    @property
    def row_format(self) -> str:
        return "prompts" if self.settings.on_policy == 1 else "dialogue"

    @property
    def needs_reference(self) -> bool:
        return True

    @property
    def compares_distributions(self) -> bool:
        return True

    @property
    def reference_method(self) -> str:
        return _METHODS[self.settings.teacher_precision]

    @property
    def sampling(self) -> Sampling | None:
        share = self.settings.on_policy
        return Sampling("student", self.spec.get("rl.max_tokens"), share=share) if share else None

    @property
    def divergence(self) -> str:
        if self.settings.kl != "auto":
            return self.settings.kl
        return "reverse" if self.settings.on_policy else "forward"

    def describe(self) -> str:
        share = self.settings.on_policy
        answers = {0: "the data's answers", 1: "the student's samples"}.get(share, f"answers, {share:.0%} sampled")  # type: ignore[call-overload]
        return f"distillation by {self.divergence} KL on {answers}"

    def check(self) -> None:
        spec, settings = self.spec, self.settings
        if not spec.teacher:
            raise Refusal("nothing says whom the student learns from.", "Set teacher to a hub id or a folder.")
        if spec.model.new_tokens:
            raise Refusal("the teacher has no probabilities for tokens that are added to the student.", "Remove them.")
        if settings.mix != Settings().mix and settings.kl != "mixed":
            raise Refusal("distill.mix would have no effect.", "Add distill.kl=mixed, or unset it.")
        heeded = (*_SAMPLING_KEYS, "system_prompt") if settings.on_policy == 1 else _SAMPLING_KEYS
        for name, value in spec.get("rl"):
            if value != getattr(Rl(), name) and not (settings.on_policy and name in heeded):
                raise Refusal(
                    f"rl.{name} would have no effect with distill.on_policy={settings.on_policy:g}.",
                    f"Unset it: ~rl.{name}",
                )
        if settings.on_policy:
            check_sampling(self)
        if settings.on_policy == 1 and (spec.eval.score or spec.eval.pattern):
            raise Refusal("eval.score needs answers, and distill.on_policy=1 reads only prompts.", "Unset it.")

    def collate(self, examples: list[Example], collate: Collate) -> Batch:
        batch = super().collate(examples, collate)
        if self.settings.on_policy:
            batch["sampled_logprobs"] = sampled_logprobs(examples)
        return batch

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        mix = {"forward": 0.0, "reverse": 1.0, "mixed": self.settings.mix}[self.divergence]
        found = model.divergences(batch, mix, self.settings.temperature, self.spec.get("rl.temperature"))
        sums = {"loss": found.divergences.sum()}
        if self.settings.on_policy:
            gaps = (found.logprobs - batch["sampled_logprobs"]).abs()
            is_sampled = ~batch["sampled_logprobs"].isnan()
            sums |= {"logprob_gap": gaps.where(is_sampled, 0).sum(), "sampled": is_sampled.sum()}
        return sums
