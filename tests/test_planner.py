"""The planner's choices and refusals, for the founding cases and beyond."""

import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.spec import library

from support.commands import call, plan, refused
from support.fake_nvml import GIB, card, install
from support.sweep import sampled

CASE_B = ["recipe=full_gemma2b", "hardware=8xa100_40gb"]
CASE_C = ["recipe=lora_llama1b", "hardware=mixed_desktop"]


def state_gib(planned):
    return sum(planned["ranks"][0]["parts"][part] for part in ("weights", "gradients", "optimizer")) / GIB


def test_qlora_on_two_gpus_is_two_processes_under_ddp():
    planned = plan("recipe=qlora_llama7b", "hardware=2gpu", "hardware.gpu_model=t4")
    assert (planned["world_size"], planned["strategy"], planned["precision"]) == (2, "ddp", "fp16")
    assert [(rank["gpu_index"], rank["share"]) for rank in planned["ranks"]] == [("0", 0.5), ("1", 0.5)]
    assert planned["model"]["parameters"] - planned["model"]["trainable"] == 6_738_415_616
    assert planned["spec"]["checkpoint"]["keep"] == 2


def test_plan_with_no_gpu_at_hand_states_the_card_and_draws_bars(monkeypatch):
    install(monkeypatch, [])
    shown = call("plan", "recipe=qlora_llama7b", "hardware=2gpu").out
    assert "each is taken to be an A100 40GB" in shown
    assert re.search(r"A100 40GB +50.0% +█+▒+·* +[\d.]+ GiB +39.4 GiB", shown)


def test_full_gemma_must_shard():
    planned = plan(*CASE_B)
    assert (planned["strategy"], planned["precision"], planned["chunked_loss"]) == ("fsdp", "bf16", True)
    assert planned["spec"]["kl"]["beta"] > 0
    assert state_gib(planned) * 8 == pytest.approx(39.0 + 4.9, abs=0.1), "AdamW state and the frozen reference"


def test_full_gemma_under_ddp_is_refused_with_the_arithmetic():
    message = refused("plan", *CASE_B, "strategy=ddp", "precision=fp32", "kl.beta=0")
    assert "weights 9.7 GiB + gradients 9.7 GiB + optimizer 19.5 GiB" in message
    assert "(A100 40GB) has 39.4 GiB" in message
    assert "Fits: strategy=fsdp (" in message
    forced = plan(*CASE_B, "strategy=ddp", "precision=fp32", "memory.must_fit=false")
    assert forced["warnings"][0].startswith("Predicted not to fit")


def test_full_gemma_with_8bit_adam_and_no_reference_replicates():
    job = [*CASE_B, "precision=fp32", "train.optimizer=adamw_8bit", "kl.beta=0"]
    planned = plan(*job, "train.exact_embedding_state=false")
    assert planned["strategy"] == "ddp"
    assert state_gib(planned) == pytest.approx(24.4, abs=0.05)
    by_default = plan(*job, "strategy=ddp", "memory.must_fit=false")
    assert state_gib(by_default) == pytest.approx(24.4 + 256000 * 2304 * (8 - 2 - 8 / 256) / GIB, abs=0.05)


def test_mixed_desktop_shares_work_by_each_cards_means():
    planned = plan(*CASE_C)
    assert (planned["strategy"], planned["offload"], planned["world_size"]) == ("ddp", "none", 4)
    assert [rank["device"] for rank in sorted(planned["ranks"], key=lambda rank: rank["share"])] == [
        "RTX 3070",
        "RTX 3070 Ti",
        "RTX 3080",
        "RTX 3080 Ti",
    ]
    assert planned["host_peak_bytes"] < 8 * GIB
    assert planned["environment"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_mixed_desktop_in_full_with_offload_is_refused_on_host_ram():
    assert re.search(
        r"needs [\d.]+ GiB of host RAM on a node, which has 8.0 GiB",
        refused("plan", *CASE_C, "method=full", "offload=all"),
    )


def test_too_little_ram_for_every_rank_drops_the_weakest_cards_and_says_why():
    planned = plan(*CASE_C, "hardware.host_ram_gib=4")
    assert [rank["device"] for rank in planned["ranks"]] == ["RTX 3080", "RTX 3080 Ti"]
    assert planned["environment"]["CUDA_VISIBLE_DEVICES"] == "1,3"
    assert "host RAM" in planned["warnings"][0]


def test_a_cpu_plan_leaves_room_for_holes_in_the_heap():
    arguments = ["recipe=quickstart", "hardware=cpu", "data.max_length=512"]
    (roomy,) = plan(*arguments, "memory.must_fit=false", "memory.micro_batch_tokens=2048")["ranks"]
    assert roomy["peak_bytes"] + roomy["headroom_bytes"] > 7.45 * GIB  # what such a run was seen to hold
    (tight,) = plan(*arguments, "hardware.host_ram_gib=6")["ranks"]
    assert tight["micro_batch_tokens"] < 2048


def test_smaller_cards_get_smaller_micro_batches_and_the_weakest_sets_the_precision(monkeypatch):
    install(monkeypatch, [card("Tesla T4", 8, (7, 5)), card()])
    planned = plan("recipe=lora_llama1b", "train.global_batch_size=256", "hardware.gpu_ids=0,1")
    small, large = planned["ranks"]
    assert planned["precision"] == "fp16"
    assert small["micro_batch_tokens"] < large["micro_batch_tokens"]
    assert small["share"] < large["share"]
    assert small["peak_bytes"] + small["headroom_bytes"] <= small["capacity_bytes"] == 8 * GIB


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("recipe=lora_llama8b hardware=2gpu hardware.gpu_model=h100_80gb", ("ddp", "none", False)),
        ("recipe=lora_llama8b hardware=2gpu hardware.gpu_model=rtx_4090", ("ddp", "none", True)),
        (
            "recipe=lora_llama8b hardware=4nodes_4xa100_40gb method=full hardware.gpu_model=h100_80gb",
            ("hsdp", "none", False),
        ),
        ("recipe=lora_llama8b hardware=4nodes_4xa100_40gb method=full", ("fsdp", "none", False)),
        ("recipe=lora_llama8b hardware=1gpu method=full", ("zero2", "optimizer", False)),
    ],
)
def test_auto_takes_the_fastest_that_fits(arguments, expected):
    planned = plan(*arguments.split())
    assert (planned["strategy"], planned["offload"], planned["checkpointed_blocks"] > 0) == expected
    assert planned["checkpointed_blocks"] < planned["model"]["blocks"], "only as many as needed"
    assert all(planned["reasons"].values())


def test_offload_is_chosen_only_if_host_ram_allows():
    message = refused("plan", "recipe=lora_llama8b", "hardware=1gpu", "method=full", "hardware.host_ram_gib=64")
    assert "method=lora (" in message


def test_idle_ranks_and_what_varies_are_named():
    planned = plan(
        "recipe=quickstart", "hardware=8gpu", "train.global_batch_size=5", "method=lora_int8", "lora.dropout=0.1"
    )
    assert "3 of 8 ranks are idle" in planned["warnings"][0]
    assert [each.split()[0] for each in planned["variations"]] == ["bf16", "lora.dropout", "int8's"]


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3", "falcon", "deepseek_v3", "opt", "phi3", "qwen3_next"])
def test_any_architecture_is_counted_and_traced(kind, tmp_path):
    config = AutoConfig.for_model(kind)
    config.save_pretrained(tmp_path)
    planned = plan(
        f"model.name={tmp_path}",
        "method=full",
        "hardware=8gpu",
        "strategy=fsdp",
        "offload=none",
        "memory.must_fit=false",
        "data.max_length=128",
    )
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(config).named_parameters()
    text = [each for name, each in stock if not re.search("vision_tower|multi_modal_projector", name)]
    assert planned["model"]["parameters"] == sum(each.numel() for each in text)
    assert not [warning for warning in planned["warnings"] if "cannot be traced" in warning]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sampled(library.available("recipe"), ["full_gemma2b"]))
def test_every_shipped_recipe_rehearses(recipe):
    hardware = {"full_gemma2b": "8xa100_40gb", "qlora_llama70b": "8gpu", "qlora_llama7b": "2gpu"}
    hardware = (hardware | {"long_llama8b": "2gpu"}).get(recipe, "1gpu")
    output = call("rehearse", f"recipe={recipe}", f"hardware={hardware}", "hardware.cache_dir=cache").out
    strategy = re.search(r"strategy +(\w+)", output)[1]
    assert f"Placement is as planned: {strategy}" in output
    assert "step 3/3" in output
    assert "random weights" in output
    assert "It cannot show GPU memory" in output


def test_an_older_torch_shards_quantised_weights_with_zero3(monkeypatch):
    monkeypatch.setattr("launcher.plan.layout.fsdp_shards_bytes", lambda: False)
    assert plan("recipe=qlora_llama70b", "hardware=8gpu")["strategy"] == "zero3"
    assert "upgrade torch" in refused("plan", "recipe=qlora_llama70b", "hardware=8gpu", "strategy=fsdp")


@pytest.mark.sweep
def test_a_script_that_asks_for_a_plan_is_not_blamed_for_the_models_tensors():
    message = refused("plan", "recipe=lora_llama8b", "objective=dpo", "hardware=1gpu", "data.max_length=900000")
    assert "grows with the tokens in one pass" in message
    assert "made at" not in message
