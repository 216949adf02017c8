"""The invariance tests on CUDA, with NCCL where there are two cards. `make gpu-check` runs them, also on the CPU."""

import os

import pytest
import torch

from support import reference
from support.commands import curve, read_json, run_together, write_only

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

DEVICE = os.environ.get("LAUNCH_TEST_DEVICE", "cuda")
RANKS = 2 if DEVICE == "cuda" and torch.cuda.device_count() > 1 else 1
HAS_BF16 = DEVICE == "cpu" or (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0))
PLAIN = "ddp" if RANKS > 1 else "single"
LAYOUTS = [f"strategy={PLAIN}", "strategy=fsdp offload=all", "strategy=zero2 offload=optimizer", "strategy=zero3"]
LAYOUTS += ["strategy=fsdp", "strategy=zero1"] * (RANKS > 1)
HALF = "bf16" if HAS_BF16 else "fp16"
# Each setting, with the tolerance of its loss against plain fp32 PyTorch on the CPU.
CASES = {
    **{f"method=full precision=fp32 {layout}": 1e-4 for layout in LAYOUTS},
    **{f"method=full precision={HALF} {layout}": 0.05 for layout in LAYOUTS},
    f"method=full precision=fp32 train.optimizer=paged_adamw_8bit strategy={PLAIN}": 0.05,
    f"method=lora precision=fp32 memory.activation_checkpointing=true strategy={PLAIN}": 1e-4,
    f"method=lora_int8 precision={HALF} strategy={PLAIN}": 0.1,
}
QUANTISED = [f"method=qlora precision=fp32 {layout}" for layout in LAYOUTS]
# Gathering in 16 bits must not touch the packed bytes.
GATHERED = [f"method={method} precision={HALF} strategy=" for method in ("qlora", "lora_int8")]
SHARDED = "fsdp" if RANKS > 1 else "fsdp offload=all"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, world):
    folders = {
        setting: tmp_path_factory.mktemp("gpu")
        for setting in (*CASES, *QUANTISED, *(each + layout for each in GATHERED for layout in (PLAIN, SHARDED)))
    }
    for setting, folder in folders.items():
        hardware = [f"hardware.device_type={DEVICE}", f"hardware.devices_per_node={RANKS}", "speed.tf32=false"]
        write_only(*world.arguments, *hardware, *setting.split(), f"output_dir={folder}")
    run_together(list(folders.values()))
    return folders


@pytest.mark.parametrize("setting", CASES)
def test_matches_plain_pytorch(setting, runs, world):
    expected = reference.fine_tune(world.model, world.rows, None if "method=full" in setting else {})[1]
    steps = 1 if "fp16" in setting else reference.STEPS  # its skipped steps shift the rest
    assert curve(runs[setting], "loss")[:steps] == pytest.approx(curve(expected, "loss")[:steps], abs=CASES[setting])
    devices = [entry["device"] for entry in read_json(runs[setting] / "placement.json")]
    assert devices == [f"cuda:{rank}" if DEVICE == "cuda" else "cpu" for rank in range(RANKS)]
    assert "flash kernel failed" not in (runs[setting] / "events.jsonl").read_text()


@pytest.mark.parametrize("setting", QUANTISED[1:])
def test_qlora_is_the_same_on_every_layout(setting, runs):
    assert curve(runs[setting]) == pytest.approx(curve(runs[QUANTISED[0]]), abs=1e-4)


@pytest.mark.parametrize("setting", GATHERED)
def test_fsdp_gathers_quantised_weights_unharmed(setting, runs):
    assert curve(runs[setting + SHARDED], "loss")[0] == pytest.approx(curve(runs[setting + PLAIN], "loss")[0], abs=1e-4)
