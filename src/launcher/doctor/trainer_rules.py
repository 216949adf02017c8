"""A DeepSpeed file's values: their types, and their agreement with the Trainer's arguments."""

import ast
from collections.abc import Iterator

from launcher.doctor.configs import Config
from launcher.doctor.finding import Finding, Setting, Settings, text
from launcher.doctor.jobs import Launch
from launcher.doctor.programs import Program

# As transformers' HfTrainerDeepSpeedConfig pairs them.
_ARGUMENTS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
}
_CLASSES = ("TrainingArguments", "SFTConfig", "DPOConfig", "KTOConfig", "ORPOConfig", "RewardConfig", "GRPOConfig")


def _number(settings: Settings, key: str) -> float | None:
    try:
        return float(text(settings, key))
    except ValueError:
        return None


def script_arguments(program: Program | None) -> Settings:
    """Where it makes them in one place. Those that are not literals have no value."""
    nodes = ast.walk(program.tree) if program else ()
    calls = [each for each in nodes if isinstance(each, ast.Call) and ast.unparse(each.func).endswith(_CLASSES)]
    if program is None or len(calls) != 1:
        return {}
    return {
        each.arg or "**": Setting(
            str(program.path), each.value.lineno, each.value.value if isinstance(each.value, ast.Constant) else None
        )
        for each in calls[0].keywords
    }


def _types(settings: Settings, keys: tuple[str, ...]) -> Iterator[Finding]:
    for key in keys:
        if _number(settings, key) is not None and isinstance(value := settings[key].value, str):
            message = f'{key} is the string "{value}", where a number is needed. The run stops on it.'
            yield settings[key].error("value-type", message, "Remove the quotes.")


def check_against_trainer(config: Config, launch: Launch | None, program: Program | None) -> Iterator[Finding]:
    own, in_script, flags = config.settings, script_arguments(program), launch.program_flags if launch else {}
    yield from _types(in_script, tuple(set(_ARGUMENTS.values())))
    if config.is_json:
        yield from _types(own, (*_ARGUMENTS, "train_batch_size"))
    for key in ("fp16.enabled", "bf16.enabled"):
        if config.is_json and key in own and own[key].value in ("false", "False"):
            message = f'{key} is the string "{own[key].value}", which some versions take for true.'
            yield own[key].warning("value-type", message, "Write false, without quotes.")
    uses_trainer = bool(program and program.call("Trainer"))
    for key, argument in _ARGUMENTS.items():
        given = flags | in_script
        ours, theirs = _number(own, key), _number(given, argument)
        if ours is None or theirs is None or ours == theirs:
            continue
        # accelerate lets DeepSpeed's accumulation win, with a line in the log.
        is_certain = uses_trainer and (argument in in_script or key != "gradient_accumulation_steps")
        outcome = "The Trainer stops with a ValueError" + ("." if is_certain else ", or one of them silently wins.")
        message = f"{key} is {ours:g} here, and {argument} is {theirs:g} at {given[argument].place}. {outcome}"
        fix = 'Write "auto" here.'
        yield own[key].finding("deepspeed-disagrees", "error" if is_certain else "warning", message, fix)
    for name in ("fp16", "bf16") if uses_trainer else ():
        asked, other = text(flags | in_script, name).lower(), own.get(f"{name}.enabled")
        if other and isinstance(other.value, bool) and asked in ("true", "false") and asked != str(other.value).lower():
            message = f"{name}.enabled is {str(other.value).lower()} here and {asked} for the Trainer, which stops."
            yield other.error("deepspeed-disagrees", message, 'Write "auto" here.')
