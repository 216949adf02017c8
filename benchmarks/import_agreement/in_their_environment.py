"""Runs configs in Axolotl or LLaMA-Factory, and writes down what their Trainer holds. It imports nothing of ours.

usage: python in_their_environment.py TOOL. It reads one job's folder from each line of its input, and answers "done".
"""

import json
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from safetensors.torch import load_file

MANY_DEVICES = 8


class Recorded(BaseException):
    """Ends the tool's run. It passes the tool's own handlers."""


def plain_name(name: str) -> str:
    name = re.sub(r"^(pretrained_model\.)?(base_model\.model\.)?", "", name)
    return re.sub(r"\.(modules_to_save\.)?default\b", "", name).replace("v_head.summary", "score")


def _sequences(row: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each side of a pair. `trained` is None where only a score is."""
    if "chosen_input_ids" in row:
        sides = [(row[f"{side}_input_ids"], row.get(f"{side}_labels")) for side in ("chosen", "rejected")]
    elif "prompt_ids" in row:
        prompt, ignored = row["prompt_ids"], [-100] * len(row["prompt_ids"])
        sides = [(prompt + row[f"{side}_ids"], ignored + row[f"{side}_ids"]) for side in ("chosen", "rejected")]
    elif "chosen_ids" in row:
        sides = [(row[f"{side}_ids"], None) for side in ("chosen", "rejected")]
    else:
        sides = [(row["input_ids"], row.get("labels", row["input_ids"]))]
    return [{"ids": ids, "trained": labels and [each != -100 for each in labels]} for ids, labels in sides]


def _examples(dataset: Any) -> list[list[dict[str, Any]]]:
    found = []
    for row in dataset or ():
        if "packing_params" in row:  # its mask numbers the examples
            for number in sorted(set(row["attention_mask"]) - {0}):
                places = [at for at, each in enumerate(row["attention_mask"]) if each == number]
                found.append(_sequences({key: [row[key][at] for at in places] for key in ("input_ids", "labels")}))
        else:
            found.append(_sequences(row))
    return found


def _settings(trainer: Any, state: Any) -> dict[str, Any]:
    arguments, model, schedule = trainer.args, trainer.model, trainer.lr_scheduler
    schedule = getattr(schedule, "scheduler", schedule)
    dropouts = [
        each.p for name, each in model.named_modules() if name.endswith("lora_dropout.default") and hasattr(each, "p")
    ]
    group = trainer.optimizer.param_groups[0]
    stopping = [each for each in trainer.callback_handler.callbacks if hasattr(each, "early_stopping_patience")]
    return {
        "train": _examples(trainer.train_dataset),
        "eval": _examples(trainer.eval_dataset),
        "weights": {
            plain_name(name): list(each.shape) for name, each in model.named_parameters() if each.requires_grad
        },
        "lora_dropout": max(dropouts, default=0.0),
        "batch": arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps,
        "steps": state.max_steps,
        "rates": [arguments.learning_rate * schedule.lr_lambdas[0](step) for step in range(state.max_steps)],
        "eval_every": state.eval_steps if arguments.eval_strategy == "steps" and trainer.eval_dataset else None,
        "save_every": state.save_steps if arguments.save_strategy == "steps" else None,
        "keep": arguments.save_total_limit,
        "patience": stopping[0].early_stopping_patience if stopping else None,
        "adam": [*group.get("betas", group.get("adamw_betas")), group.get("eps", group.get("adamw_eps"))],
        "weight_decay": arguments.weight_decay,
        "clip": arguments.max_grad_norm,
    }


@torch.no_grad()
def _start_from(model: Any, file: Path) -> None:
    """What each program draws at random, so that both start from the same weights."""
    ours = load_file(file)
    for name, weight in model.named_parameters():
        if (value := ours.get(plain_name(name))) is not None and weight.requires_grad and value.shape == weight.shape:
            weight.copy_(value)
    for name, module in model.named_modules():
        if name == "v_head.dropout":
            module.p = 0.0


def _record(folder: Path, run: Callable[[Path], None]) -> dict[str, Any]:
    """The settings at the start of training, and the losses too if the job has a starting point."""
    found: dict[str, Any] = {"losses": []}
    trains = (folder / "start.safetensors").exists()

    class Recorder(transformers.TrainerCallback):
        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            found.update(_settings(trainers[0], state))
            if not trains:
                raise Recorded
            _start_from(trainers[0].model, folder / "start.safetensors")

        def on_train_end(self, *_: Any, **__: Any) -> None:
            raise Recorded

    trainers, train, step = [], transformers.Trainer.train, transformers.Trainer.training_step

    def recording_train(trainer: Any, *arguments: Any, **options: Any) -> Any:
        trainers.append(trainer)
        trainer.add_callback(Recorder())
        return train(trainer, *arguments, **options)

    def recording_step(trainer: Any, *arguments: Any, **options: Any) -> Any:
        """Its own log rounds the loss."""
        loss, at = step(trainer, *arguments, **options), trainer.state.global_step
        found["losses"] += [0.0] * (at + 1 - len(found["losses"]))
        found["losses"][at] += float(loss)
        return loss

    count = transformers.Trainer._get_num_items_in_batch

    def counting_targets(trainer: Any, batches: list[Any], *arguments: Any) -> Any:
        """Some versions divide by the labels, though nothing predicts the first. That only scales the loss."""
        for batch in batches:
            if "labels" in batch:
                batch["labels"][:, 0] = -100
        return count(trainer, batches, *arguments)

    transformers.Trainer._get_num_items_in_batch = counting_targets
    transformers.Trainer.train, transformers.Trainer.training_step = recording_train, recording_step
    try:
        run(folder / "config.yaml")
    except Recorded:
        return found
    raise RuntimeError("it did not train")


def _axolotl() -> Callable[[Path], dict[str, Any]]:
    import axolotl.common.datasets
    import axolotl.train  # noqa: F401
    from axolotl.cli.train import do_cli
    from axolotl.utils.config import normalize_config
    from axolotl.utils.dict import DictDefault

    def job(folder: Path) -> dict[str, Any]:
        found = _record(folder, lambda file: do_cli(str(file)))
        # It cannot train on several CPU processes, and still says what its batch would be.
        whole = yaml.safe_load((folder / "for_many_devices.yaml").read_text(encoding="utf-8"))
        os.environ["WORLD_SIZE"] = str(MANY_DEVICES)
        config = DictDefault({"micro_batch_size": 1, "num_epochs": 1, "learning_rate": 0} | whole)
        config.gradient_accumulation_steps, config.batch_size = config.gradient_accumulation_steps or 1, None
        normalize_config(config)
        return found | {"batch_on_many": config.batch_size}

    return job


def _llama_factory() -> Callable[[Path], dict[str, Any]]:
    from llamafactory.data.mm_plugin import get_mm_plugin
    from llamafactory.data.template import TEMPLATES
    from llamafactory.train.tuner import run_exp

    for template in TEMPLATES.values():  # some ask for an image processor even on text, and the tiny model has none
        template.mm_plugin = get_mm_plugin("base")

    def run(file: Path) -> None:
        sys.argv = ["llamafactory-cli", str(file)]
        run_exp()

    return lambda folder: _record(folder, run)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    tool = {"axolotl": _axolotl, "llama_factory": _llama_factory}[sys.argv.pop()]()
    for line in sys.stdin:
        folder = Path(line.strip())
        if not (child := os.fork()):  # the imports are done, and each job still starts afresh
            with (folder / "their.log").open("w") as log:
                for stream in (1, 2):
                    os.dup2(log.fileno(), stream)
            try:
                os.chdir(folder)
                result = tool(folder)
            except BaseException as error:
                traceback.print_exc()
                result = {"error": " ".join(f"{type(error).__name__}: {error}".split())[:300]}
            (folder / "theirs.json").write_text(json.dumps(result), encoding="utf-8")
            os._exit(0)
        os.waitpid(child, 0)
        print("done", file=answers, flush=True)


if __name__ == "__main__":
    main()
