"""Which keys the built-in task reads, and which a user's own `Task` does."""

from launcher.errors import Refusal
from launcher.spec.keys import all_keys, keys_under
from launcher.spec.schema import DATA_SOURCE_KEYS, EVAL_SOURCE_KEYS, OBJECTIVE_SECTIONS, Source, Spec


def is_own_task(spec: Spec) -> bool:
    return spec.task.target is not None


def default_method(spec: Spec) -> str:
    return "full" if is_own_task(spec) else "lora"


def check_task_keys(spec: Spec) -> None:
    if spec.memory.activation_offload is True and spec.memory.activation_checkpointing is False:
        raise Refusal(
            "memory.activation_offload moves the inputs of checkpointed blocks, and no block is checkpointed.",
            "Use memory.activation_checkpointing=auto.",
        )
    if is_own_task(spec):
        _check_own_task(spec)
    else:
        _check_language_model(spec)


def _changed(spec: Spec, names: list[str]) -> list[str]:
    return [name for name in names if spec.get(name) != all_keys()[name].default]


def _check_own_task(spec: Spec) -> None:
    unread = [key for section in ("model", "data", *OBJECTIVE_SECTIONS) for key in keys_under(section)]
    unread += ["objective", "reference", "teacher", "memory.chunked_loss", "memory.packing"]
    unread += [*EVAL_SOURCE_KEYS, "speed.fp8"]
    unread += ["speed.fused"] if spec.speed.fused is True else []
    if spec.speed.liger:
        raise Refusal("speed.liger works only for the built-in task, on CUDA.", "Remove it.")
    if spec.parallel.context not in ("auto", 1):
        raise Refusal(
            f"parallel.context splits the attention of the built-in task, and {spec.task.target} has its own.",
            "For a long sequence, a task can use memory.activation_offload and memory.tiled_mlp.",
        )
    if ignored := _changed(spec, unread):
        raise Refusal(
            f"{ignored[0]} would have no effect: {spec.task.target} builds its own model, examples and loss.",
            "Pass what it needs as task.args.NAME.",
        )


def _check_language_model(spec: Spec) -> None:
    if spec.task.args:
        raise Refusal("task.args is set, but task.target names no class to pass them to.")
    if not spec.model.name:
        raise Refusal(
            "nothing says what to train.", "Give recipe=NAME (see `launch list`), or model.name and data.path."
        )
    if spec.reference and not spec.needs_reference:
        raise Refusal("reference is set, but nothing would use it.", "Add kl.beta=0.1 or objective=dpo, or remove it.")
    objective = spec.chosen_objective
    if spec.teacher and not objective.has_teacher:
        raise Refusal("teacher is set, but nothing would use it.", "Add objective=distill, or remove it.")
    if spec.reference and objective.has_teacher:
        raise Refusal("reference is set, but the frozen model here is the teacher.", "Use teacher in its place.")
    others = [key for name in OBJECTIVE_SECTIONS if name not in objective.sections for key in keys_under(name)]
    if ignored := _changed(spec, others):
        key = ignored[0]
        own = [each for name in objective.sections for each in keys_under(name)]
        raise Refusal(
            f"{key} would have no effect under objective={spec.objective}.",
            f"{f'Use {own[0]}, and unset' if own else 'Unset'} it: ~{key}",
        )
    objective.check()
    fields = [f"{part}.{name}_field" for part in ("data", "eval") for name in ("anchor", "positive", "negative")]
    if objective.head != "embedding" and (ignored := _changed(spec, fields)):
        raise Refusal(f"{ignored[0]} would have no effect under objective={spec.objective}.", "Add objective=embed.")
    if spec.model.adapter and spec.method == "full":
        raise Refusal(
            "model.adapter goes on training an adapter, and method=full has none.",
            "Use method=lora, or merge it with `launch export RUN` and give that folder as model.name.",
        )
    if spec.model.train_only and spec.method != "full":
        raise Refusal(
            f"model.train_only chooses among the weights of a full fine-tune, and the method is {spec.method}.",
            "Use method=full, or choose layers with lora.targets and lora.also_train.",
        )
    sources = spec.data.sources
    if sources and (ignored := _changed(spec, DATA_SOURCE_KEYS)):
        raise Refusal(f"{ignored[0]} belongs to data.path, and data.sources is in use.", "Set it in a source's entry.")
    if len({source.weight is None for source in sources}) > 1:
        raise Refusal("some of data.sources have a weight and some do not.", "Weigh all, or none to use each row once.")
    for source in spec.data.entries:
        _check_fields(source, "data")
    _check_fields(spec.eval, "eval")
    if not spec.eval.is_named and (ignored := _changed(spec, EVAL_SOURCE_KEYS)):
        raise Refusal(f"{ignored[0]} says how to read the evaluation's own data, and there is none.", "Set eval.path.")


def _check_fields(source: Source, section: str) -> None:
    if bool(source.chosen_field) != bool(source.rejected_field):
        raise Refusal(
            f"{section}.chosen_field and {section}.rejected_field go together.", "Set both, or neither to detect them."
        )
    answered = source.prompt_field or source.response_field or source.chosen_field
    if (source.text_field and (answered or source.messages_field)) or (source.prompt_field and source.messages_field):
        raise Refusal(
            f"{section}.prompt_field, {section}.text_field and {section}.messages_field each choose a format.",
            "Keep one, and set the others to null.",
        )
