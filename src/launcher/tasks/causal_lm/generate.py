"""Prompting a run's model the way that it was trained."""

from pathlib import Path

import torch

from launcher.data.encode import Encoder
from launcher.plan.schema import Plan
from launcher.results.configs import generation_config
from launcher.run.folder import RunFolder
from launcher.tasks.causal_lm.export import trained_model
from launcher.tasks.causal_lm.inputs import find_corpus


def _device_for(plan: Plan) -> torch.device:
    """The first card, if the merged model fits on it."""
    needed = 1.2 * plan.model.parameters * (4 if plan.precision == "fp32" else 2)
    return torch.device("cuda" if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > needed else "cpu")


def generate(
    folder: RunFolder, plan: Plan, checkpoint: Path | None, prompts: list[str], max_tokens: int, temperature: float
) -> list[str]:
    """Without a checkpoint, the base model's."""
    trained, device = trained_model(folder, plan, checkpoint, whole=False), _device_for(plan)
    model, tokenizer = trained.in_memory().to(device), trained.blueprint.tokenizer
    model.generation_config, encoder = generation_config(trained.blueprint), Encoder(tokenizer, plan.spec)
    as_dialogue = plan.data.has_dialogues if plan.data else find_corpus(plan).has_dialogues
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    texts = []
    for prompt in prompts:
        ids = torch.tensor([encoder.prompt(prompt, as_dialogue)], device=device)
        stop = tokenizer.eos_token_id
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, pad_token_id=stop, **sampling
        )
        texts.append(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))
    return texts
