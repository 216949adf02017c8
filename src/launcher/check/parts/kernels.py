"""Each kernel and shortcut on the device, in 16 bits, against its plain form in fp32."""

import copy
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM

from launcher.check import fake_cuda, tiny
from launcher.check.bench import Bench
from launcher.check.result import Result, Skipped, attempt, require
from launcher.data.batch import collate
from launcher.data.examples import Tokens
from launcher.kernels import fused
from launcher.kernels.attention import varlen_fault
from launcher.kernels.chunked_loss import ChunkedHead
from launcher.models.adapters import add_adapters, lora_layers
from launcher.models.config import for_training
from launcher.models.loading.load import build
from launcher.models.loading.place import DTYPES
from launcher.models.quantize import FORMATS
from launcher.models.with_loss import to_device
from launcher.spec.schema import Lora, Model
from launcher.tasks.causal_lm.model import LanguageModel
from launcher.train.device import configure_cuda

_LENGTHS = (19, 3, 12, 70)
# Of a product, from rounding the weights: NF4 keeps them within about a tenth, and int8 a hundredth.
_QUANTISATION = {"qlora": 0.12, "lora_int8": 0.03}
_STALL = 0.05  # seconds; building a kernel takes longer, and running one a fiftieth of that


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found.detach().float().cpu() - expected).norm() / expected.norm())


def _flash(bench: Bench, head_size: int) -> str:
    if not bench.cards or bench.half != "bf16":
        raise Skipped("it needs a card of compute capability 8.0")
    fault = varlen_fault(torch.device("cuda"), torch.bfloat16, head_size)
    return require(fault is None, fault or "outputs and gradients within 3% of the plain path")


def _gradients(model: Any) -> Tensor:
    return torch.cat([each.grad.flatten().float().cpu() for each in model.parameters() if each.grad is not None])


def _architecture(bench: Bench, kind: str) -> str:
    """The fast path may be about as far from fp32 as the stock model is in the same 16 bits."""
    device, dtype = torch.device(bench.device), DTYPES[bench.half]
    torch.manual_seed(0)
    # Rounding would flip a choice of experts, or of the key that sharp attention picks, and drown any real fault.
    every_expert = (
        {"num_experts_per_tok": count} if (count := tiny.ARCHITECTURES[kind].get("num_local_experts")) else {}
    )
    config = for_training(tiny.config(kind, initializer_range=0.05, **every_expert), Model())
    exact = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in exact.named_parameters():
        if "q_norm" in name:
            parameter.data /= len(parameter) ** 0.5
    stock, ours = (copy.deepcopy(exact).to(device) for _ in range(2))
    examples = [torch.randint(3, config.vocab_size, (length,)) for length in _LENGTHS]
    for model, mixed in ((exact, False), (stock, True)):
        for example in examples:
            ids = example.to(model.device)
            with torch.autocast(device.type, dtype, enabled=mixed):
                logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
            functional.cross_entropy(logits.float(), ids[1:], reduction="sum").backward()

    fast = LanguageModel(ours, None, packed=True, chunked=True)
    if bench.cards and bench.half == "bf16":
        fast.use_flash(device, dtype)
    batch = collate([Tokens(each.numpy(), np.arange(len(each)) > 0) for each in examples], packed=True)
    with torch.autocast(device.type, dtype):
        loss = fast.next_token_loss(to_device(batch, device), 0)["loss"]
    loss.backward()
    own, stocks = (_error(_gradients(model), _gradients(exact)) for model in (ours, stock))
    flash = f"; flash for heads of {', '.join(map(str, fast.flash_sizes))}" if fast.flash_sizes else ""
    return require(
        own <= 2 * stocks + 0.005, f"gradients {own:.2%} from fp32, and the stock model's {stocks:.2%}{flash}"
    )


def _fp16_head(bench: Bench) -> str:
    """Many equal targets and one large feature: the sum over tokens is far beyond fp16, and the mean is not."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny.config(initializer_range=0.001))
    weight, tokens = model.get_output_embeddings().weight, 2048
    hidden, targets = torch.randn(tokens, weight.shape[1]), torch.zeros(tokens, dtype=torch.long)
    hidden[:, 0] = 200
    (expected,) = torch.autograd.grad(functional.cross_entropy(hidden @ weight.T, targets), weight)
    head = ChunkedHead(model.to(bench.device), None)
    with torch.autocast(bench.device, torch.float16):
        loss, _ = head(hidden.to(bench.device), None, targets.to(bench.device), 0.0, False)
    error = _error(torch.autograd.grad(loss / tokens, head.weight)[0], expected)
    return require(error < 0.01, f"the weight's gradient is {error:.2%} from fp32")


def _quantised(bench: Bench, method: str) -> str:
    torch.manual_seed(0)
    weight, inputs, grad_outputs = torch.randn(384, 256), torch.randn(33, 256), torch.randn(33, 384)
    inputs[:, 0] *= 8  # an outlier column, which int8 multiplies apart
    on_device = [each.to(bench.device, DTYPES[bench.half]) for each in (weight, inputs, grad_outputs)]
    outputs = FORMATS[method](on_device[0], None)(on_device[1].requires_grad_())
    outputs.backward(on_device[2])
    assert on_device[1].grad is not None
    errors = _error(outputs, inputs @ weight.T), _error(on_device[1].grad, grad_outputs @ weight)
    measured = f"outputs {errors[0]:.1%} and gradients {errors[1]:.1%} from the unquantised layer's"
    return require(all(error < _QUANTISATION[method] for error in errors), measured)


def _new_lengths(bench: Bench) -> str:
    if not bench.cards:
        raise Skipped("only CUDA builds kernels as it goes")
    seconds = []
    for length in range(300, 370, 7):
        states = torch.randn(1, 8, length, 128, device="cuda", dtype=DTYPES[bench.half], requires_grad=True)
        torch.cuda.synchronize()
        started = time.perf_counter()
        functional.scaled_dot_product_attention(states, states, states, is_causal=True).sum().backward()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return require(statistics.median(seconds) < _STALL, f"{statistics.median(seconds) * 1000:.1f} ms for each")


def _fusions(bench: Bench, kind: str) -> str:
    """As a run proves them, at a real width, and without the timing."""
    device, dtype = torch.device("cuda"), DTYPES[bench.half]
    policy = build(tiny.config(kind, hidden_size=1024, intermediate_size=2048, head_dim=64), dtype, False)
    add_adapters(policy, Lora())
    model = LanguageModel(policy, None, packed=True, chunked=True)
    model.adapted = lora_layers(policy)
    faults = {name: fusion.prove(device, dtype, timed=False) for name, fusion in fused.attach(model).items()}
    told = "; ".join(f"{name}: {fault or 'right'}" for name, fault in faults.items())
    return require(not any(faults.values()), told)


def run(bench: Bench) -> Iterator[Result]:
    configure_cuda(tf32=False)
    for head_size in (64, 128, 256):
        yield attempt(f"flash attention, heads of {head_size}", _flash, bench, head_size)
    for kind in tiny.ARCHITECTURES:
        yield attempt(f"{kind} in {bench.half}", _architecture, bench, kind)
    for kind in ("llama", "gemma2", "gpt_oss") if bench.cards else ():
        yield attempt(f"the fusions of {kind}", _fusions, bench, kind)
    yield attempt("the chunked head in fp16", _fp16_head, bench)
    for method in FORMATS:
        yield attempt(f"the frozen layers of {method}", _quantised, bench, method)
    yield attempt("attention on lengths not seen before", _new_lengths, bench)
    for method in () if bench.cards else fake_cuda.METHODS:
        yield attempt(f"{method} on fake cuda tensors", fake_cuda.forward, bench, method)
