"""Other libraries' private names: each still means what it did, and none is used outside `compat/`."""

import ast
import importlib.util
import re
import tomllib
from functools import wraps
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from packaging.requirements import Requirement
from packaging.version import Version
from peft import LoraConfig, inject_adapter_in_model
from test_packing_and_chunked_loss import stock
from torch import nn
from transformers import AutoModelForCausalLM

from launcher.check import tiny
from launcher.compat import datasets as datasets_names
from launcher.compat import peft as peft_names
from launcher.compat import torch as torch_names
from launcher.compat import transformers as transformers_names
from launcher.models.experts import fused_experts

from support.commands import ROOT

SOURCE = ROOT / "src/launcher"
# Python's own, which are documented in spite of their names.
PUBLIC = {"_replace", "_asdict", "_fields", "_exit", "_current_frames"}
UNDOCUMENTED_MODULES = (
    "transformers.core_model_loading",
    "transformers.conversion_mapping",
    "transformers.integrations",
)


def is_private(name):
    return bool(re.fullmatch(r"_(?!_).*|ds_(id|tensor)", name)) and name not in PUBLIC


def private_uses(code):
    tree = ast.parse(code)
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            names = {node.attr} - own
        elif isinstance(node, ast.ImportFrom) and node.module.startswith(UNDOCUMENTED_MODULES):
            names = {"_module"}
        elif isinstance(node, ast.ImportFrom):
            names = {*node.module.split("."), *(each.name for each in node.names)}
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            names = {str(getattr(node.args[1], "value", ""))}
        else:
            continue
        if any(map(is_private, names)):
            yield ast.unparse(node)


def test_private_names_are_used_only_in_compat():
    bad = "from torch._C import a\nfrom transformers.integrations.moe import b\nc._d = getattr(c, 'ds_id', self._e)"
    assert len(list(private_uses(bad))) == 4
    files = [path for path in SOURCE.rglob("*.py") if path.parent.name != "compat"]
    found = {str(path.relative_to(SOURCE)): list(private_uses(path.read_text(encoding="utf-8"))) for path in files}
    assert {name: uses for name, uses in found.items() if uses} == {}


@pytest.mark.parametrize("library", ["transformers", "deepspeed", "peft"])
def test_no_later_release_than_the_tested_one_is_admitted(library):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (admitted,) = (each.specifier for each in map(Requirement, dependencies) if each.name == library)
    tested = Version(re.search(rf"(?m)^{library}==(.*)", (ROOT / "constraints.txt").read_text())[1])
    assert tested in admitted
    assert f"{tested.major}.{tested.minor + 1}" not in admitted


def test_torch():
    tensor, module = torch.tensor([3.0, 4.0]), nn.Linear(1, 1)
    before = torch_names.version_of(tensor)
    torch_names.foreach_mul_([tensor], 2.0)
    assert torch_names.version_of(tensor) > before
    assert torch_names.foreach_norm([tensor], 2)[0] == 10
    module.register_buffer("kept", tensor)
    module.register_buffer("scratch", tensor, persistent=False)
    assert [torch_names.is_persistent_buffer(module, name) for name in ("kept", "scratch")] == [True, False]
    torch_names.set_members(module, {"weight": tensor})
    assert (module.weight is tensor, list(module.parameters())) == (True, [])
    with torch_names.FakeTensorMode():
        assert isinstance(torch.empty(2**40), torch_names.FakeTensor)


def test_torch_lists_the_groups_that_others_have_made():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert dist.new_group([0]) in torch_names.process_groups()
    finally:
        dist.destroy_process_group()


def test_transformers_heeds_the_attention_and_the_experts_that_are_set():
    model = stock("mixtral")
    (experts, *_) = fused_experts(model).values()
    transformers_names.set_experts_implementation(experts, "nonesuch")
    assert transformers_names.experts_implementation(experts) == "nonesuch"
    with pytest.raises(KeyError, match="nonesuch"):
        model(torch.ones(1, 3, dtype=torch.long))
    transformers_names.set_attention(model.config, "neither")
    with pytest.raises(KeyError, match="neither"):
        model(torch.ones(1, 3, dtype=torch.long))
    gate, up = torch.randn(2, 5, 48)
    gated = transformers_names.apply_gate(experts, torch.cat([gate, up], dim=-1))
    torch.testing.assert_close(gated, nn.functional.silu(gate) * up)


def test_transformers_lists_the_weights_that_stay_in_fp32_or_may_be_missing():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny.config("deepseek_v3", n_routed_experts=8))
    assert "e_score_correction_bias" in transformers_names.fp32_patterns(model)
    assert list(transformers_names.optional_weight_patterns(model)) == []


def test_a_copy_has_its_own_global_inside_its_decorators():
    def doubled(function):
        @wraps(function)
        def wrapper(*arguments):
            return 2 * function(*arguments)

        return wrapper

    @doubled
    def method(text, *, end="!"):
        return f"{is_private(text)}{end}"

    assert transformers_names.with_global(method, "is_private", len)("abc") == "3!3!"
    assert method("abc") == "False!False!"


def test_peft_runs_the_adapter_that_is_activated_through_our_variant(monkeypatch):
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(4)
    inject_adapter_in_model(LoraConfig(target_modules=["0"], init_lora_weights=False), model)
    adapted, layer = model(x), model[0]
    assert layer.cast_input_dtype_enabled
    peft_names.use_lean_forward(layer, ["default"])
    torch.testing.assert_close(model(x), adapted)
    monkeypatch.setattr(layer.lora_variant["default"], "forward", lambda *_, result, **__: result * 0)
    assert not model(x).any()
    peft_names.activate([layer], "another")
    torch.testing.assert_close(model(x), layer.base_layer(x))
    assert layer.lora_A["default"].weight.requires_grad


def test_datasets_fingerprints_its_content():
    from datasets import Dataset

    first, same, other = (datasets_names.fingerprint_of(Dataset.from_dict({"a": [each]})) for each in (1, 1, 2))
    assert first == same != other


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("deepspeed/runtime/fp16/loss_scaler.py", ["self.cur_scale =", "self.cur_iter =", "self.last_overflow_iter ="]),
        ("deepspeed/runtime/zero/stage3.py", ["self.fp32_partitioned_groups_flat =", "self.loss_scaler ="]),
        ("deepspeed/runtime/zero/stage_1_and_2.py", ["self.loss_scaler ="]),
        ("deepspeed/runtime/zero/partition_parameters.py", ["param.ds_id =", "param.ds_tensor ="]),
        ("deepspeed/accelerator/cpu_accelerator.py", ['"ShareMemCommBuilder"', "def is_fp16_supported"]),
        ("transformers/integrations/liger.py", ["_apply_liger_kernel_to_instance"]),
        ("transformers/integrations/moe.py", ["._apply_post_expert_norm("]),
        ("transformers/integrations/mxfp4.py", ["def convert_moe_packed_tensors(", "rows_per_chunk"]),
        (
            "transformers/generation/continuous_batching/continuous_api.py",
            ["self.logit_processor =", "self.num_return_sequences =", "self.batch_processor"],
        ),
        ("transformers/generation/continuous_batching/cb_logits_processors.py", ["self.tensors_required ="]),
        ("torch/cuda/__init__.py", ["torch._C._cuda_getArchFlags()"]),
    ],
)
def test_names_that_need_workers_or_a_card_are_still_in_the_librarys_source(file, names):
    """Setting an attribute that has been renamed would raise nothing."""
    library, _, inside = file.partition("/")
    text = Path(importlib.util.find_spec(library).origin).parent.joinpath(inside).read_text(encoding="utf-8")
    assert [name for name in names if name not in text] == []
