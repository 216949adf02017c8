"""The KL penalty and DPO in plain PyTorch."""

from torch.nn import functional
from transformers import AutoTokenizer

from launcher.check import reference

from support.commands import curve

BETA = 0.5
OBJECTIVES = {"kl": f"kl.beta={BETA}", "dpo": "objective=dpo"}


def plain_curve(objective, model, frozen, world, sureness=1.0):
    tokenizer = AutoTokenizer.from_pretrained(world.model)

    def kl_loss(index):
        batch = reference.padded(tokenizer, reference.step_rows(world.rows, index))
        outputs, targets = model(**batch), batch["labels"][:, 1:] != -100
        own, other = (each.logits[:, :-1][targets].log_softmax(-1) for each in (outputs, frozen(**batch)))
        return outputs.loss + BETA * functional.kl_div(other.detach(), own, log_target=True, reduction="batchmean")

    def log_ratio(rows, side):
        batch = reference.padded(tokenizer, rows, side)
        logits = (each(**batch).logits[:, :-1].transpose(1, 2) for each in (model, frozen))
        own, other = (
            functional.cross_entropy(each, batch["labels"][:, 1:], reduction="none").sum(1) for each in logits
        )
        return other.detach() - own

    def dpo_loss(index):
        rows = reference.step_rows(world.rows, index)
        margins = 0.1 * (log_ratio(rows, "chosen") - log_ratio(rows, "rejected"))
        return functional.binary_cross_entropy_with_logits(margins, margins.new_full(margins.shape, sureness))

    return curve(reference.train(model, kl_loss if objective == "kl" else dpo_loss))
