"""Mistakes with peft and the Trainer, many of which raise no error."""

import ast
from collections.abc import Iterator

from launcher.doctor.finding import Finding, Settings, text
from launcher.doctor.programs import Program


def check_peft(program: Program) -> Iterator[Finding]:
    loads = program.call("PeftModel.from_pretrained", "AutoPeftModelForCausalLM.from_pretrained")
    trains = program.call("Trainer", ".backward", ".print_trainable_parameters")
    is_unfrozen = program.argument("is_trainable", ".*") or "requires_grad" in program.source
    makes_another = program.call("merge_and_unload", "get_peft_model", "LoraConfig")
    if loads and trains and loads.line < trains.line and not (is_unfrozen or makes_another):
        message = "An adapter that is loaded is frozen, so nothing is trained."
        yield loads.warning("adapter-frozen", message, "Pass is_trainable=True.")
    listed = program.argument("target_modules", r"\[.*(\.\*|\\\\).*\]")
    if listed and all(
        isinstance(each, ast.Constant) for each in getattr(ast.parse(listed.value, mode="eval").body, "elts", [None])
    ):
        message = "Names in a list are matched as they stand, so this pattern finds no module."
        yield listed.warning("no-lora-targets", message, "Give the pattern as one string, not in a list.")
    headless = program.call("AutoModel.from_pretrained")
    is_own_code = program.argument("trust_remote_code", ".*")  # which may give AutoModel a head
    if headless and not is_own_code and program.argument("task_type", r".*(CAUSAL_LM|SEQ_CLS|SEQ_2_SEQ_LM).*"):
        message = "AutoModel has no head and takes no labels, and this task_type needs both."
        yield headless.warning("wrong-model-class", message, "Load it with the task's AutoModelFor... class.")


def check_evaluation(arguments: Settings) -> Iterator[Finding]:
    """`arguments` are the Trainer's, from a script or a command line."""
    has_strategy = any(key in arguments for key in ("eval_strategy", "evaluation_strategy", "config", "**"))
    if "eval_steps" in arguments and "output_dir" in arguments and not has_strategy and text(arguments, "eval_steps"):
        message = "If these go to the Trainer, it does not evaluate: it ignores eval_steps unless eval_strategy is set."
        yield arguments["eval_steps"].warning("never-evaluates", message, "Set eval_strategy to steps.")
