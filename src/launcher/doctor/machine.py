"""Checks of this machine. What is in order is reported as a note, so that the output describes the set-up."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from launcher.doctor.finding import Finding, Place
from launcher.errors import Refusal, first_line
from launcher.hardware import host
from launcher.hardware.cards import Card
from launcher.hardware.nvml import visible_cards
from launcher.hardware.torch_builds import suitable_build
from launcher.plan.environment import LAUNCHER_VARIABLES
from launcher.units import GIB, size

_TIMEOUT = 120
_QUANTIZE = (
    "import torch, bitsandbytes.functional as f; f.quantize_4bit(torch.ones(64, 64, "
    "device='cuda' if torch.cuda.is_available() else 'cpu'), quant_type='nf4')"
)
_HUB = (
    "from huggingface_hub import get_hf_file_metadata as get, hf_hub_url as url; "
    "get(url('HuggingFaceTB/SmolLM2-135M', 'config.json'), timeout=10)"
)
_HERE = Place()


def _python(code: str) -> tuple[bool, str]:
    """In a process of its own, since a broken native library can crash or hang."""
    try:
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        return False, f"no answer within {_TIMEOUT} seconds"
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return done.returncode == 0, lines[-1][:300] if lines else f"exit code {done.returncode}"


def _cards_and_torch(cards: list[Card]) -> Iterator[Finding]:
    for card in cards:
        major, minor = card.capability
        message = (
            f"GPU {card.index}: {card.name}, {size(card.free_bytes)} free, "
            f"compute capability {major}.{minor}{' (no bf16)' if major < 8 else ''}."
        )
        yield _HERE.note("card", message)
    if not cards:
        yield _HERE.note("card", "No NVIDIA GPU is visible, so runs here use the CPU.")
    if len({card.name for card in cards}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        message = "The cards differ, so CUDA may number them unlike nvidia-smi. launch is not affected."
        yield _HERE.warning("card-order", message, "For other tools, export CUDA_DEVICE_ORDER=PCI_BUS_ID.")
    works, said = _python(
        "import torch; print(torch.__version__, torch.version.cuda, "
        "torch.cuda.is_available() and bool(torch.ones(1).cuda().sum()))"
    )
    version, cuda, usable = said.split() if works else ("", "", "")
    build = suitable_build([card.capability for card in cards], cards[0].driver_cuda if cards else None)
    fix = f"pip install {build.pip_arguments}" if build else "No build suits these cards under this driver. Update it."
    if not works:
        yield _HERE.error("torch", f"torch does not work: {said}", fix)
    elif cards and cuda == "None":
        yield _HERE.error("torch", f"torch {version} was built without CUDA, so the GPUs cannot be used.", fix)
    elif cards and usable != "True":
        yield _HERE.error("torch", f"torch {version} needs CUDA {cuda}, and cannot use this driver.", fix)
    else:
        yield _HERE.note("torch", f"torch {version} works" + (f", with CUDA {cuda}." if cards else "."))


def _libraries() -> Iterator[Finding]:
    for name, code, needed_for in (
        ("bitsandbytes", _QUANTIZE, "qlora, lora_int8 and 8-bit AdamW"),
        ("deepspeed", "import deepspeed", "the ZeRO strategies"),
    ):
        works, said = _python(code)
        if works:
            yield _HERE.note(name, f"{name} {metadata.version(name)} works.")
        else:
            message = f"{name}, which {needed_for} need, fails: {said}"
            yield _HERE.error(name, message, f"Reinstall {name}; DeepSpeed may need CUDA_HOME set.")
    if missing := [
        tool
        for tool in ("c++", "ninja")
        if not (shutil.which(tool) or shutil.which(tool, path=Path(sys.executable).parent))
    ]:
        message = (
            f"There is no {' or '.join(missing)}, so DeepSpeed cannot build its own kernels. launch uses none of them."
        )
        yield _HERE.note("compiler", message, "Install them for other tools, or for speed.compile.")
    else:
        yield _HERE.note("compiler", "DeepSpeed can build its CPU kernels.")


def _room(cards: list[Card]) -> Iterator[Finding]:
    shared, ram, disk = host.free_shared_memory(), host.free_ram(), host.free_disk(Path.cwd())
    small = shared < host.AMPLE_SHARED_BYTES
    message = f"/dev/shm has {size(shared)} free" + (", too little for NCCL." if small else ".")
    fix = host.SHARED_MEMORY_FIX if small else ""
    yield _HERE.finding("shared-memory", "warning" if small else "note", message, fix)
    small = ram < 2 * GIB * (len(cards) + 1)
    message = f"{size(ram)} of RAM and {host.usable_cores()} cores are free to use."
    fix = "Allow 2 GiB for each GPU, and 2 more." if small else ""
    yield _HERE.finding("host-memory", "warning" if small else "note", message, fix)
    small = disk < 20 * GIB
    message = f"The disk of this folder has {size(disk)} free."
    fix = "Point hardware.runs_dir and HF_HOME at a larger one." if small else ""
    yield _HERE.finding("disk", "warning" if small else "note", message, fix)


def _hub() -> Finding:
    if os.environ.get("HF_HUB_OFFLINE", "0").lower() in ("1", "true", "yes", "on"):
        return _HERE.note("hub", "HF_HUB_OFFLINE is set, so only cached models and data are used.")
    works, said = _python(_HUB)
    if works:
        from huggingface_hub import get_token

        token = "A token is set." if get_token() else "No token is set, which gated models need."
        return _HERE.note("hub", f"The hub answers. {token}")
    message = f"The hub does not answer: {said}"
    return _HERE.warning("hub", message, "Run `launch prepare` on a machine that is online and shares this cache.")


def _environment() -> Iterator[Finding]:
    if stale := sorted(name for name in os.environ if LAUNCHER_VARIABLES.fullmatch(name)):
        message = f"{', '.join(stale)} would leak into other launchers. launch drops them."
        yield _HERE.warning("stale-environment", message, f"unset {' '.join(stale)}")
    for name in ("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE"):
        if os.environ.get(name) == "1":
            message = f"{name}=1 makes GPUs talk over a slower path."
            yield _HERE.warning("fast-network-off", message, f"unset {name}, unless that hardware is broken.")
    default = Path(os.environ.get("HF_HOME", "~/.cache/huggingface")).expanduser() / "accelerate/default_config.yaml"
    if default.is_file():
        message = f"{default} applies to every `accelerate launch` without --config_file."
        yield _HERE.warning("default-config", message, f"Check it with `launch doctor {default}`, or remove it.")


def check_machine() -> Iterator[Finding]:
    cards: list[Card] = []
    try:
        cards = visible_cards()
    except Refusal as refusal:
        yield _HERE.error("driver", first_line(refusal), " ".join(refusal.details))
    yield from _cards_and_torch(cards)
    yield from _libraries()
    yield from _room(cards)
    yield _hub()
    yield from _environment()
