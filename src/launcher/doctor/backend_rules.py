"""Faults in DeepSpeed, FSDP and precision settings, and between the files that hold them."""

import difflib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.doctor.configs import Config
from launcher.doctor.finding import Finding, Settings, is_on, number, text
from launcher.doctor.jobs import Launch
from launcher.doctor.programs import Program
from launcher.doctor.topology import Topology
from launcher.doctor.trainer_rules import check_against_trainer
from launcher.hardware.cards import catalogue
from launcher.plan.layout import OVERFLOW_FP16

# accelerate refuses these beside deepspeed_config_file.
_DOUBLED = (
    "gradient_accumulation_steps",
    "gradient_clipping",
    "zero_stage",
    "offload_optimizer_device",
    "offload_param_device",
    "offload_param_nvme_path",
    "offload_optimizer_nvme_path",
    "zero3_save_16bit_model",
    "mixed_precision",
)
_MODEL_PARALLEL = re.compile(r"(model|tensor|pipeline|sequence|context)_parallel|^(tp|pp|sp|mp)_size$")
_GATHERS = (
    "zero_optimization.stage3_gather_16bit_weights_on_model_save",
    "zero_optimization.stage3_gather_fp16_weights_on_model_save",
)
_OLD_CARDS = {
    key.partition("_")[0].replace("rtx", "2080") for key, card in catalogue().items() if card["capability"][0] < 8
} | {"p100", "p40", "k80", "1080"}


def _replicas(config: Settings, launch: Launch | None, program: Program | None, world: int | None) -> int | None:
    """Processes that share one copy of the model, or one sequence, count once towards the batch."""
    is_split_by_flags = launch and any(_MODEL_PARALLEL.search(flag) for flag in launch.program_flags)
    is_split_in_code = program and (program.call("PipelineModule") or program.argument("mpu", ".*"))
    if not world or is_split_by_flags or is_split_in_code:
        return None
    sharing = (number(config, "sequence_parallel_size") or 1) * (number(config, "tensor_parallel.autotp_size") or 1)
    return world // sharing if sharing > 0 and world % sharing == 0 else None


def _nearest_batch_sizes(total: int, unit: int, product: int | None) -> str:
    """The multiples of `unit` on either side of `total`, and the product of the settings as they stand."""
    below = total // unit * unit
    *others, last = (str(each) for each in sorted({below, below + unit, product or 0}) if each)
    return f"{', '.join(others)} or {last}" if others else last


def _batch_arithmetic(config: Settings, world: int | None) -> Iterator[Finding]:
    total = number(config, "train_batch_size")
    micro = number(config, "train_micro_batch_size_per_gpu")
    steps = number(config, "gradient_accumulation_steps")
    if not total or min(total, micro or 1, steps or 1) < 1 or not (micro or steps):
        return
    # DeepSpeed works out a factor that is left out, so the others need only divide the total.
    has_all_factors = bool(micro and steps and world)
    unit = (micro or 1) * (world or 1)
    where, product = config["train_batch_size"], unit * (steps or 1)
    is_right = product == total if has_all_factors else total % product == 0
    if is_right:
        if not world:
            message = "The number of data-parallel processes is not known, so the batch arithmetic was not checked."
            yield where.note("not-worked-out", message, "Add the launch script or accelerate file.")
        return
    if total % unit:
        sizes = _nearest_batch_sizes(total, unit, product if has_all_factors else None)
        fix = f"No accumulation count gives {total}. Set train_batch_size to {sizes}."
    elif world:
        fix = f"Set gradient_accumulation_steps to {total // unit}, or train_batch_size to {product}."
    else:
        fix = "Leave train_batch_size out."
    factors = " x ".join(str(each) for each in (micro, steps, world) if each)
    relation = f"not {total}" if has_all_factors else f"which does not divide {total}"
    message = f"Micro-batch x accumulation x processes is {factors} = {product}, {relation}."
    yield where.error("batch-arithmetic", f"{message} DeepSpeed stops with an assertion.", fix)


def _auto_values(config: Settings, program: Program | None) -> Iterator[Finding]:
    automatic = [key for key, setting in config.items() if setting.value == "auto" and not key.startswith("data_types")]
    if not automatic:
        return
    where, listed = config[automatic[0]], ", ".join(automatic[:6])
    if program and (call := program.call("deepspeed.initialize")) and not program.call("Trainer", "Accelerator"):
        message = (
            f'{program.path}:{call.line} hands this file straight to DeepSpeed, so nothing fills "auto" in {listed}.'
        )
        yield where.error("auto-unfilled", message, "Write numbers in their place.")
    elif not (program and program.call("Trainer")):
        message = f'"auto" in {listed} works only where the Trainer, or for some keys accelerate, fills it in.'
        yield where.note("auto-unfilled", message, "If the script calls deepspeed.initialize itself, write numbers.")


def check_deepspeed(
    config: Config | None, launch: Launch | None, world: int | None, program: Program | None
) -> Iterator[Finding]:
    inline, json = launch.settings if launch else {}, config.settings if config else {}
    if config and launch and launch.accelerate and "deepspeed_config_file" in inline:
        in_file = {key.rpartition(".")[2]: value for key, value in launch.accelerate.settings.items()}
        for key in _DOUBLED:
            is_overridden = key == "mixed_precision" and key in launch.flags
            if is_overridden or not text(in_file, key):
                continue
            message = f"{key} belongs in {config.path} once that file is used; accelerate stops with a ValueError."
            yield in_file[key].error("setting-in-two-files", message, "Remove it here.")
    own = json if config else inline
    stage_key = "zero_optimization.stage" if config else "zero_stage"
    offload_key = "zero_optimization.offload_param.device" if config else "offload_param_device"
    stage = number(own, stage_key)
    if stage is not None and stage < 3 and text(own, offload_key, "none") != "none":
        message = f"Parameter offload does nothing at stage {stage}: the weights stay on the GPUs."
        yield own[offload_key].warning("offload-needs-stage-3", message, "Use stage 3, or remove it.")
    if stage == 3:
        if not any(is_on(own, key) or text(own, key) == "auto" for key in (*_GATHERS, "zero3_save_16bit_model")):
            message = (
                "ZeRO-3 keeps the weights in shards, and nothing gathers them, "
                "so the final save leaves no loadable weights."
            )
            fix = f'Set "{_GATHERS[0].partition(".")[2]}": true.' if config else "Set zero3_save_16bit_model: true."
            yield own[stage_key].warning("zero3-save-not-gathered", message, fix)
        if text(inline, "zero3_init_flag").lower() == "false":
            message = "Without zero.Init, every rank loads the whole model before it is sharded."
            yield inline["zero3_init_flag"].warning("zero3-after-loading", message, "Set zero3_init_flag: true.")
        if program and (late := program.loads_before_setup()):
            message = "The model is loaded before DeepSpeed is set up, so every rank holds all of it."
            fix = "Create TrainingArguments or the Accelerator before from_pretrained."
            yield late.warning("zero3-after-loading", message, fix)
    if config:
        yield from _batch_arithmetic(json, _replicas(json, launch, program, world))
        yield from _auto_values(json, program)
        yield from check_against_trainer(config, launch, program)
    if program and (clip := program.call("clip_grad_norm_")) and "gradient_clipping" not in own:
        message = "Under DeepSpeed this call clips nothing; only gradient_clipping in its config does."
        yield clip.warning("clipping-ignored", message, "Set gradient_clipping in the DeepSpeed config.")


def check_precision(config: Config | None, launch: Launch | None, models: list[Config]) -> Iterator[Finding]:
    where: Settings = {}  # each precision that is asked for
    for name in ("fp16", "bf16"):
        if config and is_on(config.settings, f"{name}.enabled"):
            where[name] = config.settings[f"{name}.enabled"]
        if launch and text(launch.settings, "mixed_precision") == name:
            where[name] = launch.settings["mixed_precision"]
        if launch and is_on(launch.program_flags, name):
            where[name] = launch.program_flags[name]
    if len(where) == 2:
        message = (
            f"This asks for bf16, and {where['fp16'].place} for fp16. The run stops, or one of them silently wins."
        )
        yield where["bf16"].error("precision-conflict", message, "Choose one, and set it in one place.")
    directives = launch.reservation.directives if launch else {}
    reserved = " ".join(text(directives, key) for key in ("gres", "gpus", "gpus_per_node", "constraint")).lower()
    old = next((card for card in sorted(_OLD_CARDS) if card in reserved), None)
    if "bf16" in where and old:
        message = (
            f"The job asks for {old} cards, below compute capability 8.0. bf16 is refused there, or emulated slowly."
        )
        yield where["bf16"].error("bf16-on-old-card", message, "Use fp16 with loss scaling, or newer cards.")
    for model in models if "fp16" in where else ():
        if (kind := text(model.settings, "model_type")) in OVERFLOW_FP16:
            message = f"{kind} overflows fp16 in the forward pass, so the loss becomes NaN."
            yield where["fp16"].error("fp16-overflows", message, "Use bf16, or fp32.")


def _model_classes(model: Config) -> list[str]:
    """From the installed transformers' source, which is read and not imported."""
    library = importlib.util.find_spec("transformers")
    if library is None or library.origin is None or "auto_map" in model.settings:
        return []
    kinds = [str(setting.value) for key, setting in model.settings.items() if key.endswith("model_type")]
    folders = {
        re.sub(r"_(text|vision|vision_model)$", "", kind.replace("-", "_"))
        for kind in kinds
        if re.fullmatch(r"[\w-]{1,60}", kind)
    }
    files = [
        file for folder in folders for file in (Path(library.origin).parent / "models" / folder).glob("modeling_*.py")
    ]
    return [name for file in files for name in re.findall(r"(?m)^class (\w+)", file.read_text(encoding="utf-8"))]


def check_fsdp(launch: Launch, shape: Topology, models: list[Config]) -> Iterator[Finding]:
    settings = launch.settings | launch.program_flags
    policy, key = text(settings, "fsdp_auto_wrap_policy").upper(), "fsdp_transformer_layer_cls_to_wrap"
    wraps_by_size = 0 < (number(settings, "fsdp_min_num_params") or 10**8) < 10**10
    if policy == "NO_WRAP" or (policy == "SIZE_BASED_WRAP" and not wraps_by_size):
        message = "This policy wraps no block, so each rank gathers the whole model at once, and FSDP saves little."
        yield settings["fsdp_auto_wrap_policy"].warning("wraps-nothing", message, "Use TRANSFORMER_BASED_WRAP.")
    if text(settings, "fsdp_state_dict_type").upper() in ("SHARDED_STATE_DICT", "LOCAL_STATE_DICT"):
        message = (
            "With a sharded state dict, Trainer.save_model() writes nothing, so the run ends with no loadable model."
        )
        fix = "Use FULL_STATE_DICT, at least for the final save."
        yield settings["fsdp_state_dict_type"].warning("fsdp-save-sharded", message, fix)
    if not text(settings, key):
        return
    classes = [name for model in models for name in _model_classes(model)]
    if not classes:
        message = "The wrap class was not checked against a model."
        yield settings[key].note("not-worked-out", message, "Add the model's config.json.")
    for name in (name for name in re.findall(r"\w+", text(settings, key)) if classes and name not in classes):
        blocks = [each for each in classes if each.endswith(("DecoderLayer", "Block", "Layer"))]
        right = [each for each in blocks if each.endswith("DecoderLayer")] or difflib.get_close_matches(
            name, blocks, 1, 0
        )
        model = text(models[0].settings, "model_type")
        message = (
            f"It wraps {name}, and the model is a {model}, which has no such class. The run stops, "
            "or nothing is wrapped."
        )
        fix = f"Remove the key, or name {right[0] if right else 'its block'}."
        yield settings[key].error("wrong-wrap-class", message, fix)
