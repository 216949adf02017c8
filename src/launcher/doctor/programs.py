"""Faults that a training script shows in its syntax tree. It is parsed, never imported."""

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.doctor.finding import Finding, Place, Setting, Severity
from launcher.doctor.topology import Topology
from launcher.errors import Refusal

_FIRST_RANK = re.compile(r"is_(local_)?main_process|is_world_process_zero|rank\w*(\(\))? == 0")
_LONGEST_STATEMENT = 80
_BARRIERS = ("barrier", "wait_for_everyone")
# Under FSDP and DeepSpeed, these gather from every rank.
_COLLECTIVE_SAVES = ("save_state", "save_checkpoint", "get_state_dict", "save_16bit_model", "save_model")


@dataclass
class Program:
    """A Python script, in which rules look for calls and literal arguments."""

    path: Path
    source: str
    tree: ast.AST
    is_flattened: bool = False
    """Whether it was read one statement at a time, having lost its indentation."""

    def _at(self, node: ast.expr | ast.keyword, value: str) -> Setting:
        return Setting(str(self.path), node.lineno, value)

    def call(self, *endings: str, within: ast.AST | None = None) -> Setting | None:
        """The first call of a function whose dotted name ends so."""
        calls = [node for node in ast.walk(within or self.tree) if isinstance(node, ast.Call)]
        for node in sorted(calls, key=lambda node: node.lineno):
            name = ast.unparse(node.func)
            if name.endswith(endings):
                return self._at(node, name)
        return None

    def argument(self, name: str, pattern: str, of: str = "") -> Setting | None:
        """The first keyword argument or dictionary entry of this name whose source matches, in any call of `of`."""
        calls = [
            each for each in ast.walk(self.tree) if isinstance(each, ast.Call) and ast.unparse(each.func).endswith(of)
        ]
        for node in (each for tree in (calls if of else [self.tree]) for each in ast.walk(tree)):
            pairs = [(node.arg, node.value)] if isinstance(node, ast.keyword) else []
            if isinstance(node, ast.Dict):
                pairs = [
                    (str(key.value), value)
                    for key, value in zip(node.keys, node.values, strict=True)
                    if isinstance(key, ast.Constant)
                ]
            for key, value in pairs:
                if key and re.fullmatch(name, key) and re.fullmatch(pattern, ast.unparse(value)):
                    return self._at(value, ast.unparse(value))
        return None

    def loads_before_setup(self) -> Setting | None:
        load = self.call("LM.from_pretrained", "AutoModel.from_pretrained")
        setup = self.call("TrainingArguments", "SFTConfig", "Accelerator")
        return load if load and setup and load.line < setup.line else None


def _statements(source: str) -> Iterator[tuple[ast.Module | None, int]]:
    """Each statement by itself, or None for a line that begins none, with its line."""
    lines, at = [line.strip() for line in source.split("\n")], 0
    while at < len(lines):
        found, length = None, 1
        for count in range(1, _LONGEST_STATEMENT if lines[at].endswith(("(", "[", "{", ",", "\\")) else 2):
            code = re.sub(r"^(el)(?=if )|^(else|try|except\b.*|finally):$|^@", "", "\n".join(lines[at : at + count]))
            with suppress(SyntaxError, ValueError, MemoryError):
                found, length = ast.parse(code + " pass" if code.endswith(":") else code), count
                break
        if lines[at]:
            yield found, at
        at += length


def read_program(path: Path, source: str) -> Program:
    try:
        with warnings.catch_warnings(action="ignore"):
            return Program(path, source, ast.parse(source))
    except (SyntaxError, ValueError, MemoryError) as error:
        with warnings.catch_warnings(action="ignore"):
            found = list(_statements(source))
        body = [each for tree, line in found if tree for each in ast.increment_lineno(tree, line).body]
        if 2 * len(body) > len(found):
            return Program(path, source, ast.Module(body, []), is_flattened=True)
        raise Refusal(f"{path}, line {getattr(error, 'lineno', None) or 1}: not valid Python.") from None


def _placement(program: Program, shape: Topology | None, is_quantized: Setting | None) -> Iterator[Finding]:
    if shape and not shape.is_distributed:
        return
    if found := program.argument("device_map", r"'(auto|balanced\w*|sequential|cuda:0)'|0|\{'': (0|'cuda:0')\}"):
        where = "onto card 0" if "0" in found.value else "across all cards"
        message = (
            f"{'With' if shape else 'If it is started with'} several processes, every rank loads its model {where}: "
            "out of memory, or tensors on different devices."
        )
        fix = "Use device_map={'': local_rank}, or none under FSDP and ZeRO-3."
        yield found.finding("device-map-under-ddp", "error" if shape else "warning", message, fix)
    if shape and shape.backend == "FSDP" and is_quantized and not program.argument("bnb_4bit_quant_storage", ".*"):
        message = "Quantised weights are stored as integers, which FSDP refuses or leaves unsharded."
        fix = "Use 4 bits with bnb_4bit_quant_storage set to the compute dtype."
        yield is_quantized.error("integer-weights-under-fsdp", message, fix)
    unused = program.argument("(ddp_)?find_unused_parameters", "True")
    if unused and "checkpoint" in program.source and not program.argument("use_reentrant", "False"):
        certain = program.argument("use_reentrant", "True")
        message = (
            "With reentrant checkpointing (the default before transformers 5), "
            "this fails with 'Expected to mark a variable ready only once'."
        )
        fix = "Pass use_reentrant=False, or do not look for unused parameters."
        yield unused.finding("reentrant-with-unused", "error" if certain else "warning", message, fix)
    yield from _collectives_on_one_rank(program, shape)


def _collectives_on_one_rank(program: Program, shape: Topology | None) -> Iterator[Finding]:
    is_sharded = shape is not None and shape.backend in ("FSDP", "DEEPSPEED")
    collectives = _BARRIERS + _COLLECTIVE_SAVES if is_sharded else _BARRIERS
    for branch in (node for node in ast.walk(program.tree) if isinstance(node, ast.If)):
        condition = ast.unparse(branch.test)
        if not _FIRST_RANK.search(condition) or condition.startswith("not "):
            continue
        if call := program.call(*collectives, within=ast.Module(branch.body, [])):
            # Another condition may keep it from running, and a barrier may pair with one in another branch.
            may_be_meant = isinstance(branch.test, ast.BoolOp) or call.value.endswith(_BARRIERS)
            severity: Severity = "error" if shape and shape.world_size and not may_be_meant else "warning"
            message = f"{call.value} is a collective, and only rank 0 reaches it, so the run hangs here."
            yield call.finding("collective-on-one-rank", severity, message, "Call it on every rank.")


def check_program(program: Program, shape: Topology | None, scales_loss: bool) -> Iterator[Finding]:
    is_quantized = program.argument("load_in_[48]bit", "True")
    has_adapters = re.search("peft|LoraConfig|add_adapter", program.source)
    if program.is_flattened:
        message = "This is not valid Python as it stands, so it was read one statement at a time."
        yield Place(str(program.path), 1).note("not-worked-out", message, "Give it with its indentation.")
    yield from _placement(program, shape, is_quantized)
    if is_quantized and not has_adapters and program.call(".train", ".backward"):
        message = "The quantised weights are frozen, and no adapter is added, so the model cannot be trained."
        yield is_quantized.error("quantized-without-adapters", message, "Add LoRA with peft's get_peft_model.")
    has_scaler = scales_loss or program.argument("fp16", "True") or program.call("GradScaler")
    keeps_fp32_copies = shape is not None and shape.backend == "DEEPSPEED"
    half = program.argument("(torch_)?dtype", r"torch\.(float16|half)|'float16'", of="from_pretrained")
    if half and has_scaler and not (has_adapters or keeps_fp32_copies):
        message = "Trainable weights in fp16 under a loss scaler fail with 'Attempting to unscale FP16 gradients'."
        yield half.error("fp16-trainable-weights", message, "Load them in fp32, and let autocast use fp16.")
    collator = program.call("DataCollatorForLanguageModeling")
    if collator and re.search(r"pad_token(_id)?\s*=\s*[\w.]*eos_token", program.source):
        message = (
            "This collator hides padding from the loss, and padding is the EOS token here, "
            "so the model never learns to stop."
        )
        yield collator.warning("eos-never-trained", message, "Use another token for padding.")
