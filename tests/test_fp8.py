"""`speed.fp8`, against a stock model whose layers round their products' inputs."""

from pathlib import Path

import pytest
import torch
from torch import nn

from launcher.check import reference, tiny
from launcher.kernels import fp8

from support.commands import curve, metrics, plan, refused
from support.models import on, train_all
from support.sweep import sampled

H100 = [
    "model.name=meta-llama/Llama-3.1-8B-Instruct",
    "data.max_length=4096",
    "hardware=1gpu",
    "hardware.gpu_model=h100_80gb",
]
RUNS = sampled(
    [f"{method}-{strategy}" for method in ("full", "lora") for strategy in ("single", "ddp", "fsdp", "zero3")],
    ["full-fsdp", "lora-fsdp", "lora-ddp"],
)


def rounded(matrix, along):
    scale = matrix.abs().amax(along, keepdim=True).clamp(min=1e-30) / 448
    return (matrix / scale).to(torch.float8_e4m3fn).float() * scale


def product(left, right):
    return rounded(left, -1) @ rounded(right, 0)


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return product(x, weight.T)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return product(grad, weight), product(grad.flatten(0, -2).T, x.flatten(0, -2))


def test_all_three_products_are_those_of_the_rounded_matrices():
    torch.manual_seed(0)
    layer, x, grad = nn.Linear(48, 32), torch.randn(3, 7, 48, requires_grad=True), torch.randn(3, 7, 32) * 1e-7
    outputs = fp8.linear(layer, x), Rounding.apply(x, layer.weight) + layer.bias
    found, wanted = (
        [each, *(part * 1e7 for part in torch.autograd.grad(each, [x, *layer.parameters()], grad))] for each in outputs
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert not fp8.linear(layer, torch.zeros(2, 48)).sub(layer.bias).any()


def test_a_small_update_to_weights_from_a_bf16_file_shows_at_its_own_size():
    torch.manual_seed(0)
    layer = nn.Linear(512, 512, bias=False)
    layer.weight.data = (0.02 * torch.randn(512, 512)).bfloat16().float()
    update = 1e-5 * torch.randn_like(layer.weight).sign()
    identity = torch.eye(512)
    seen = fp8.linear(layer, identity).T
    layer.weight.data += update
    gain = ((fp8.linear(layer, identity).T - seen) * update).sum() / update.square().sum()
    assert gain.item() == pytest.approx(1, abs=0.2)


def test_a_wrong_kernel_is_caught_at_start_up(monkeypatch):
    assert fp8.fault(torch.device("cpu"), torch.float32) is None
    monkeypatch.setattr(fp8, "scaled_mm", lambda left, right, *_, out_dtype: left.float() @ right.float())
    assert "differ from the plain ones" in fp8.fault(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def runs(once, world):
    def arguments(name):
        method, strategy = name.split("-")
        return [*world.arguments, f"method={method}", "speed.fp8=true", *on(strategy)]

    return once("fp8", lambda folder: train_all(folder, {name: arguments(name) for name in RUNS}))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_trains_on_rounded_products_and_is_evaluated_on_plain_ones(name, runs, world):
    """Only attention's layers have sizes that 16 divides. Later steps drift, as a last bit can tip a rounding."""
    lora = {} if name.startswith("lora") else None
    model, plain = reference.load(world.model, lora), reference.fine_tune(world.model, world.rows, lora)[1]
    before = model(**reference.padded(tiny.tokenizer(), world.held_out)).loss.item()
    for key, layer in model.named_modules():
        if type(layer) is nn.Linear and "self_attn" in key and "lora_" not in key:
            layer.forward = lambda x, layer=layer: Rounding.apply(x, layer.weight)
    expected = reference.train(
        model, lambda index: model(**reference.padded(tiny.tokenizer(), reference.step_rows(world.rows, index))).loss
    )
    found = metrics(runs / name)
    assert curve(found[:1]) == pytest.approx(curve(expected[:1]), rel=1e-3)
    assert abs(found[0]["loss"] - expected[0]["loss"]) < 0.1 * abs(found[0]["loss"] - plain[0]["loss"])
    assert curve(found, "loss") == pytest.approx(curve(expected, "loss"), rel=0.01)
    assert found[0]["eval_loss_before"] == pytest.approx(before, abs=1e-5)
    assert "gives the run's own" in Path(runs, name, "model/README.md").read_text()


def test_it_is_never_automatic_and_the_plan_says_what_it_gains():
    plain, faster = plan(*H100), plan(*H100, "speed.fp8=true")
    gain = faster["tokens_per_second"] / plain["tokens_per_second"]
    assert 1.1 < gain < 2
    assert not plain["spec"]["speed"]["fp8"]
    assert f"about {gain:.1f} times as fast, and changes the result" in plain["reasons"]["fp8"]
    assert "FP8's rounding" in faster["variations"]


def test_refusals(world, faulty):
    assert "has no FP8" in refused("plan", *H100, "hardware.gpu_model=a100_80gb", "speed.fp8=true")
    assert "products of its own" in refused("plan", *world.basics, "hardware=cpu", "method=lora_int8", "speed.fp8=true")
    assert "speed.fp8" in refused("plan", *faulty, "hardware=cpu", "speed.fp8=true")
