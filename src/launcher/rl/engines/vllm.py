"""vLLM, in a process of its own from the environment `hardware.vllm`. Each rank has one, on its own device.

It sleeps while the trainer runs. Each time that it wakes, it gets the policy anew: the adapter where it can load the
base itself, and otherwise whole weights, a block at a time.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save, save_file
from torch import Tensor

from launcher.child.client import Child, ChildFailed
from launcher.errors import Refusal, RunError
from launcher.models import hub
from launcher.plan.environment import LAUNCHER_VARIABLES
from launcher.rl.engines.base import Completion, Engine, Request, Setup
from launcher.spec.quantities import seconds
from launcher.spec.schema import Spec

_SERVED = Path(__file__).parents[1] / "vllm_process.py"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # it takes no others as its largest
_START_PATIENCE = 6  # times `hardware.hang_timeout`: it loads, compiles and captures graphs
# The trainer's: it has another torch, and cannot sleep with expandable segments.
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_TRIAL_PROMPT = (1, 2, 3, 4)


def find_python(spec: Spec) -> Path:
    folder = Path(spec.hardware.vllm or "")
    if not (folder / "bin/python").is_file() or not any(folder.glob("lib*/python*/*-packages/*vllm*")):
        raise Refusal(
            f"hardware.vllm={folder} is not a Python environment that has vLLM.",
            "Make one with: python -m venv FOLDER && FOLDER/bin/pip install vllm",
        )
    return folder / "bin/python"


def _environment(python: Path, device: torch.device) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLES.fullmatch(name)}
    own = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    own["PATH"] = f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}"  # for the compilers that it calls
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        own["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device.index] if visible else str(device.index)
    return {name: value for name, value in kept.items() if name not in _NOT_INHERITED} | own


class Vllm(Engine):
    """`vllm_process.py` is its other side."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.device, self.patience = setup.weights.device, seconds(setup.spec.hardware.hang_timeout)
        self.scratch = Path(tempfile.mkdtemp(prefix="launch-adapter-"))
        python = find_python(setup.spec)
        self._make_room()
        self.child = Child(_SERVED, "Served", str(python), _environment(python, self.device))
        try:
            self._call("start", self._options(), patience=_START_PATIENCE)
            if setup.plan.sends_adapter:
                self._prove_that_adapters_arrive()
        except BaseException:
            self.close()
            raise

    def _options(self) -> dict[str, Any]:
        spec, plan = self.setup.spec, self.setup.plan
        options: dict[str, Any] = {
            "model": str(hub.snapshot(spec.model.name or "", spec.model.revision, weights=True)),
            "trust_remote_code": spec.model.trust_remote_code,
            "dtype": str(self.setup.weights.dtype).removeprefix("torch."),
            "max_model_len": plan.longest + 1,
            "max_num_seqs": plan.at_once,
            "max_num_batched_tokens": plan.pass_tokens,
            "kv_cache_memory_bytes": plan.cache_bytes,
        }
        if self.device.type == "cuda":  # with the cache's size given, this is only what it checks to be free
            total = torch.cuda.get_device_properties(self.device).total_memory
            options |= {"gpu_memory_utilization": plan.engine_bytes / total * 0.8, "enable_sleep_mode": True}
        else:
            options["enforce_eager"] = True  # compiling takes minutes there
        if plan.sends_adapter:
            rank = next((each for each in _LORA_RANKS if each >= spec.lora.r), spec.lora.r)
            return options | {"enable_lora": True, "max_lora_rank": rank}
        # It starts from random weights, so one that never arrives shows in the first step's `logprob_gap`.
        return options | {"load_format": "dummy", "hf_overrides": {"quantization_config": None}}

    def _call(self, method: str, *arguments: Any, patience: float = 1, items: Iterable[bytes] = ()) -> Any:
        items = iter(items)
        try:
            limit = self.patience * patience
            return self.child.call(method, *arguments, seconds=limit, heartbeat=self.setup.heartbeat, items=items)
        except ChildFailed as failure:
            for _ in items:  # the other ranks go on gathering them
                self.setup.heartbeat()
            fix = "Its own output is in this rank's log. rl.engine=builtin samples without it."
            raise RunError(f"{str(failure).splitlines()[0][:500]}", fix) from failure

    def _make_room(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _wake_with_adapter(self, tensors: dict[str, Tensor]) -> None:
        lora = self.setup.spec.lora
        layers = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in tensors})
        alpha = lora.alpha * lora.r**0.5 if lora.rslora else lora.alpha
        config = {"peft_type": "LORA", "r": lora.r, "lora_alpha": alpha, "target_modules": layers, "bias": "none"}
        (self.scratch / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
        save_file(tensors, self.scratch / "unfinished")
        (self.scratch / "unfinished").rename(self.scratch / "adapter_model.safetensors")  # it may map the last one
        self._call("wake_with_adapter", str(self.scratch))

    def _prove_that_adapters_arrive(self) -> None:
        """vLLM serves the bare base where it finds no layer for an adapter. A new adapter would hide that for long."""
        real, generator = self.setup.weights.adapter(), torch.Generator().manual_seed(0)
        noise = {name: torch.randn(each.shape, generator=generator).to(each.dtype) / 10 for name, each in real.items()}
        found = []
        for tensors in (real, noise):
            self._wake_with_adapter(tensors)
            self._call("open_cache")
            found += self.generate([Request(_TRIAL_PROMPT, 1, (0,))])
            self._call("sleep")
        if found[0] == found[1]:
            raise RunError(
                "vLLM ignores this model's adapter, so it would sample from the base.", "Use rl.engine=builtin."
            )

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._make_room()
        if self.setup.plan.sends_adapter:
            self._wake_with_adapter(self.setup.weights.adapter())
        else:
            parts = self.setup.weights.merged()
            blocks = (
                save({name: each.to("cpu", copy=True).contiguous() for name, each in part.items()}) for part in parts
            )
            self._call("wake_with_weights", items=blocks)
            self._make_room()
        self._call("open_cache")
        yield
        self._call("sleep")

    def generate(self, requests: list[Request]) -> list[Completion]:
        def number(request: Request) -> int:
            """Each turn of a rollout has its own."""
            return int.from_bytes(hashlib.sha256(repr((request.seed, len(request.ids))).encode()).digest()[:7])

        asked = [(list(each.ids), each.max_tokens, number(each)) for each in requests]
        return [Completion(*each) for each in self._call("generate", asked, self.temperature, self.setup.stop_ids)]

    def close(self) -> None:
        self.child.close()
        shutil.rmtree(self.scratch, ignore_errors=True)
