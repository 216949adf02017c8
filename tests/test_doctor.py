"""`launch doctor` on other people's launch files, and on this machine."""

import json
import re
import sys
from pathlib import Path

import pynvml
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.api import foreign_recipes
from launcher.doctor import machine

from support.commands import ROOT, call, execute, refused
from support.doctor import doctor, examined, faults, reported_ids
from support.fake_nvml import card, install

FIXTURES = ROOT / "tests/fixtures/doctor"

# Every error and warning of each folder, and words that the report must hold.
EXPECTED = {
    "two-nodes-three-processes": (
        "E:processes-not-divisible E:multi-gpu-overrides-backend W:offload-needs-stage-3",
        "start 1 on each",
    ),
    "slurm-half-the-gpus": (
        "E:idle-gpus E:typographic-characters E:variable-never-set W:port-from-uid W:fast-network-off",
        "16 GPUs are reserved and 8",
    ),
    "slurm-rank-expanded-early": ("E:node-rank-expanded-early", "Every node claims rank 0"),
    "ds-batch-arithmetic": ("E:batch-arithmetic", "48, 60 or 72"),
    "ds-auto-unfilled": ("E:auto-unfilled", "tune.py:5"),
    "ds-multinode-default-pdsh": ("E:pdsh-under-srun", "standard"),
    "fsdp-wrong-wrap-class": ("E:wrong-wrap-class", "Qwen2DecoderLayer"),
    "zero3-save-no-gather": ("W:zero3-save-not-gathered", "no loadable weights"),
    "fsdp-sharded-final-save": ("W:fsdp-save-sharded", "writes nothing"),
    "log-host-ram-kill": ("E:host-memory", "not GPU memory"),
    "log-one-huge-tensor": ("E:one-huge-tensor", "encoder.py, line 61"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_each_broken_set_up_and_its_fixed_twin(name):
    findings = doctor(*(path for path in (FIXTURES / name).rglob("*") if path.is_file() and "fixed" not in path.parts))
    assert faults(findings) == set(EXPECTED[name][0].split())
    assert EXPECTED[name][1] in json.dumps(findings)
    if (FIXTURES / name / "fixed").exists():
        assert faults(doctor(FIXTURES / name / "fixed")) == set()


@pytest.mark.parametrize(
    "folder", sorted(file.parent for file in FIXTURES.glob("*/expect.json")), ids=lambda each: each.name
)
def test_each_case_gets_its_finding_in_the_doctors_own_words(folder):
    expect = json.loads((folder / "expect.json").read_text())
    findings = doctor(*(path for path in folder.iterdir() if path.name != "expect.json"))
    assert not {each["id"] for each in findings} & set(expect.get("not_ids", ()))
    assert not (expect.get("no_error") and any(each["severity"] == "error" for each in findings))
    for key, severities in {"error": ["error"], "warning": ["error", "warning"]}.items():
        told = [
            f"{each['message'].partition(' says: ')[0]} {each['fix']}"
            for each in findings
            if each["severity"] in severities
        ]
        assert key not in expect or any(re.search(expect[key], each, re.IGNORECASE) for each in told), findings


def test_another_tools_recipe_is_planned_for_the_cards_here(monkeypatch):
    install(monkeypatch, [card("Tesla T4", 15, (7, 5))])
    recipe = "base_model: meta-llama/Llama-3.2-1B\nsequence_len: 512\ngradient_checkpointing: true\n"
    assert faults(examined(r_yaml=recipe)) == {"W:recipe-does-not-fit"}  # 1.2 billion weights of 16 bytes each
    assert [each["id"] for each in examined(r_yaml=recipe + "adapter: lora")] == ["recipe-memory"]
    assert [each["id"] for each in examined(r_yaml="base_model: never/downloaded")] == ["not-worked-out"]
    rules = {name for name, _ in reported_ids(Path(foreign_recipes.__file__))}
    assert rules == {"recipe-does-not-fit", "recipe-memory", "not-worked-out"}


def test_severity_follows_what_is_known():
    notes = [each["id"] for each in doctor(FIXTURES / "slurm-half-the-gpus") if each["severity"] == "note"]
    assert "node-rank-expanded-early" in notes
    assert [
        (each["id"], each["severity"], each["line"]) for each in doctor(FIXTURES / "ds-auto-unfilled/ds_config.json")
    ] == [("auto-unfilled", "note", 2)]


BATCH = (
    "#!/bin/bash\n#SBATCH -N2 --gpus-per-node=a100:4\n#SBATCH --ntasks-per-node 1\nexport HEAD=$(scontrol show "
    "hostnames | head -1)\n"
)

C10D = "torchrun --nnodes $SLURM_NNODES --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint $HEAD:29500 t.py"

STATIC = "torchrun --nnodes=2 --nproc_per_node=4 --master_addr=$HEAD --node_rank=RANK t.py"

SCRIPTS = [
    (f"srun {C10D}", ""),
    (f'CMD="{STATIC}"\nsrun --label bash -c "$CMD"'.replace("RANK", r"\$SLURM_PROCID"), ""),
    (f'CMD="{STATIC}"\nsrun --label bash -c "$CMD"'.replace("RANK", "$SLURM_PROCID"), "E:node-rank-expanded-early"),
    (f'R=$SLURM_NODEID\nargs=({STATIC})\nsrun "${{args[@]}}"'.replace("RANK", "$R"), "E:node-rank-expanded-early"),
    (f"srun {STATIC}".replace("RANK", "0"), "E:same-rank-on-every-node"),
    (C10D, "E:launcher-without-srun"),
    (f"srun --ntasks-per-node=4 {C10D}", "E:launcher-per-gpu"),
    (f"srun -n 8 apptainer exec i.sif {C10D}", "E:launcher-per-gpu"),
    (f"G=2\nsrun {C10D}".replace("node 4", "node $((G * 4))"), "E:more-processes-than-gpus"),
    (f"srun {C10D}".replace("node 4", "node ${GPUS:-1}"), "E:idle-gpus"),
    (f"srun {C10D}".replace("$SLURM_NNODES", "4"), "E:node-count-mismatch"),
    (f"srun {C10D}".replace("$HEAD", "localhost"), "E:head-address-is-local"),
    (f"srun bash -c '{C10D}'".replace("$HEAD", "$(hostname)"), "E:head-address-is-local"),
    (f"srun {C10D}".replace("$HEAD", "$MASTER"), "E:variable-never-set"),
    (f"source site.sh\nsrun {C10D}".replace("$HEAD", "$MASTER"), ""),
    (f"srun {C10D}".replace("29500", "$SLURM_JOB_ID"), "W:port-out-of-range"),
    (f"srun bash -c '{C10D} --out $(date +%s)'", "W:timestamp-per-node"),
    (f"export RANK=0\nsrun {C10D}", "W:stale-environment"),
    (f"srun {C10D}\n#SBATCH --time=1", "E:directive-ignored"),
    (f"srun {C10D} \\ \n --lr 1", "E:broken-continuation"),
    ("srun deepspeed --num_nodes 2 --num_gpus 4 t.py", "E:pdsh-under-srun"),
    (
        "srun accelerate launch --multi_gpu --num_machines 2 --num_processes $(expr 2 \\* 4) --rdzv_backend c10d t.py",
        "E:no-head-address",
    ),
    ("python t.py", "W:one-process-many-gpus"),
    (f'echo "a “quoted” – word"  # and “here”\nsrun {C10D}', ""),
]


@pytest.mark.parametrize(("body", "expected"), SCRIPTS, ids=range(len(SCRIPTS)))
def test_batch_scripts(body, expected):
    assert faults(examined(job_sbatch=BATCH + body + "\n")) == set(expected.split())


ZERO = "distributed_type: DEEPSPEED\nnum_processes: 4\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n"

FSDP = "distributed_type: FSDP\nnum_processes: 2\nfsdp_config:\n  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n"

STAGE_2, TWO = {"zero_optimization": {"stage": 2}}, "torchrun --nproc-per-node 2 t.py"
BATCH_OF_2 = {"train_batch_size": 2, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}

SETS = [
    ({"a_yaml": ZERO + "  zero_stage: 3\n", "ds_json": STAGE_2}, "E:setting-in-two-files"),
    (
        {"a_yaml": ZERO + "mixed_precision: bf16\n", "ds_json": STAGE_2 | {"fp16": {"enabled": True}}},
        "E:setting-in-two-files E:precision-conflict",
    ),
    (
        {"r_sh": f"{TWO} --deepspeed ds.json --bf16 --lr 1", "ds_json": STAGE_2 | {"fp16": {"enabled": True}}},
        "E:precision-conflict",
    ),
    (
        {
            "r_sh": "deepspeed --num_gpus=3 t.py --deepspeed ds.json",
            "ds_json": {"train_batch_size": 32, "train_micro_batch_size_per_gpu": 4},
        },
        "E:batch-arithmetic",
    ),
    (
        {
            "r_sh": "deepspeed --num_gpus=2 t.py --deepspeed ds.json",
            "ds_json": '{"train_batch_size": 32, // fine\n"train_micro_batch_size_per_gpu": 4,}',
        },
        "",
    ),
    ({"r_sh": "accelerate launch --num_machines 2 --num_processes 4 --machine_rank $R t.py"}, "W:no-head-address"),
    ({"a_yaml": ZERO, "ds_json": BATCH_OF_2}, "E:batch-arithmetic"),
    ({"a_yaml": ZERO, "ds_json": BATCH_OF_2 | {"sequence_parallel_size": 2}}, ""),
    ({"a_yaml": ZERO, "ds_json": BATCH_OF_2 | {"tensor_parallel": {"autotp_size": 2}}}, ""),
    ({"a_yaml": ZERO, "ds_json": BATCH_OF_2, "t_py": "deepspeed.initialize(model=PipelineModule(layers, 2))"}, ""),
    ({"r_sh": "deepspeed --num_gpus=4 t.py --deepspeed ds.json --model-parallel-size 2", "ds_json": BATCH_OF_2}, ""),
    ({"r_sh": TWO, "ds_json": STAGE_2}, "W:config-never-read"),
    ({"a_yaml": ZERO.replace("DEEPSPEED", "MULTI_GPU"), "ds_json": STAGE_2}, "E:section-ignored"),
    ({"a_yaml": "distributed_type: 'NO'\nnum_processes: 2"}, "W:one-process-only"),
    ({"a_yaml": "distributed_type: 'NO'", "r_sh": "accelerate launch --num_processes 2 t.py"}, "E:one-process-only"),
    ({"a_yaml": "distributed_type: MULTI_GPU\nnum_processes: 4\ngpu_ids: 0,1"}, "E:more-processes-than-gpus"),
    ({"a_yaml": FSDP.replace("TRANSFORMER_BASED", "NO")}, "W:wraps-nothing"),
    ({"a_yaml": FSDP + "mixed_precision: fp16", "config_json": {"model_type": "gemma2"}}, "E:fp16-overflows"),
    ({"a_yaml": FSDP + "  fsdp_transformer_layer_cls_to_wrap: GPT2Block", "config_json": {"model_type": "gpt2"}}, ""),
    ({"r_sh": f"#SBATCH --gres=gpu:v100:2\n{TWO} --bf16"}, "E:bf16-on-old-card"),
    (
        {"r_sh": f"#SBATCH -o logs/%j.out\n#SBATCH --job-name=$NAME\n{TWO}"},
        "W:log-folder-missing E:variable-in-directive",
    ),
    ({"r_sh": f"docker run --gpus all image {TWO}"}, "W:small-shared-memory"),
    ({"r_sh": TWO, "t_py": "m = A.from_pretrained(x, device_map='auto')"}, "E:device-map-under-ddp"),
    ({"r_sh": "python t.py", "t_py": "m = A.from_pretrained(x, device_map='auto')"}, ""),
    (
        {"r_sh": TWO, "t_py": "m = A.from_pretrained(x, load_in_8bit=True, device_map={'': 0})\nt.train()"},
        "E:device-map-under-ddp E:quantized-without-adapters",
    ),
    ({"a_yaml": FSDP, "t_py": "import peft\nc = C(load_in_4bit=True)"}, "E:integer-weights-under-fsdp"),
    ({"a_yaml": FSDP, "t_py": "if a.is_main_process:\n    a.save_state('x')"}, "E:collective-on-one-rank"),
    (
        {
            "r_sh": TWO,
            "t_py": "A(gradient_checkpointing_kwargs={'use_reentrant': True}, ddp_find_unused_parameters=True)",
        },
        "E:reentrant-with-unused",
    ),
    ({"t_py": "m = A.from_pretrained(x, dtype=torch.float16)\nB(fp16=True)"}, "E:fp16-trainable-weights"),
    ({"t_py": "t.pad_token = t.eos_token\nDataCollatorForLanguageModeling(t)"}, "W:eos-never-trained"),
    (
        {
            "a_yaml": ZERO,
            "ds_json": {"zero_optimization": {"stage": 3}},
            "t_py": "AutoModelForCausalLM.from_pretrained(x)\nAccelerator().clip_grad_norm_(p, 1)",
        },
        "W:zero3-after-loading W:zero3-save-not-gathered W:clipping-ignored",
    ),
    ({"ds_json": '{"zero_optimization": {"stage": 2'}, "E:unreadable"),
    ({"pod_yaml": "a: 1\n---\nb: 2"}, "W:unreadable"),
    ({"ds_json": STAGE_2 | {"optimizer": {"params": {"lr": "2e-5"}}}}, "E:value-type"),
    ({"r_sh": "accelerate launch --zero_stage 2 t.py --num_processes 2"}, "W:section-ignored W:flag-after-script"),
]


@pytest.mark.parametrize(("files", "expected"), SETS, ids=range(len(SETS)))
def test_files_judged_together(files, expected):
    assert faults(examined(**files)) == set(expected.split())


@pytest.mark.parametrize(
    ("script", "wrong", "right", "warning"),
    [
        ("m = PeftModel.from_pretrained(m, 'a'{})\nTrainer(m).train()", "", ", is_trainable=True", "adapter-frozen"),
        ("LoraConfig(target_modules={})", "['.*q_proj']", "'.*q_proj'", "no-lora-targets"),
        (
            "m = {}.from_pretrained('a')\nLoraConfig(task_type='CAUSAL_LM')",
            "AutoModel",
            "AutoModelForCausalLM",
            "wrong-model-class",
        ),
        ("TrainingArguments(output_dir='o', eval_steps=9{})", "", ", eval_strategy='steps'", "never-evaluates"),
    ],
)
def test_mistakes_in_a_trainer_script_and_their_mends(script, wrong, right, warning):
    assert faults(examined(t_py=script.format(wrong))) == {f"W:{warning}"}
    assert faults(examined(t_py=script.format(right))) == set()


def test_nothing_is_executed_and_what_is_unknown_is_said():
    findings = examined(
        r_sh="touch ran\ntorchrun --nproc-per-node $(touch ran; echo 2) t.py\n"
        "accelerate launch --config_file gone.yaml t.py",
        t_py="open('ran', 'w')",
    )
    assert not Path("ran").exists()
    assert [(each["id"], each["line"]) for each in findings] == [("not-worked-out", 2), ("not-worked-out", 3)]
    assert "no file" in refused("doctor", "nowhere.sh")


@pytest.mark.parametrize("hardware", ["2nodes_3xa6000", "4gpu"])
@pytest.mark.parametrize("strategy", ["ddp", "hsdp", "zero2", "zero3"])
def test_our_own_files_have_no_fault(hardware, strategy, faulty):
    call("plan", *faulty, f"hardware={hardware}", f"strategy={strategy}", "--out", "run")
    assert faults(doctor("run", ROOT / "scripts/slurm/multinode.sh")) == set()


@pytest.mark.slow
def test_accelerates_default_config_has_no_fault():
    execute(Path(sys.executable).with_name("accelerate"), "config", "default", "--config_file", "default.yaml")
    assert doctor("default.yaml") == []


SAMPLES = sorted(
    path for path in FIXTURES.rglob("*") if path.is_file() and path.name not in ("expect.json", "recipe.yaml")
)

SCRAPS = [
    b"",
    b'"',
    b"'",
    b"$(",
    b"${",
    b"$((1/0))",
    b"\0",
    b"\xff",
    b"\n",
    b"- ",
    b": ",
    b"{",
    b"[",
    b"-1",
    b"0",
    b"1e999",
    b"&a *a",
    b"`",
    b"\\",
]


@settings(max_examples=400)
@given(
    st.sampled_from(SAMPLES),
    st.lists(
        st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 9, 9999]), st.sampled_from(SCRAPS)), min_size=1, max_size=3
    ),
)
def test_cut_off_and_mangled_files_never_crash_it(sample, edits):
    content = sample.read_bytes()
    for where, cut, put in edits:
        at = int(where * len(content))
        content = content[:at] + put + content[at + cut :]
    Path(sample.name).write_bytes(content)
    others = [path for path in sample.parent.iterdir() if path.is_file() and path != sample]
    assert all(finding["message"] and finding["fix"] for finding in doctor(sample.name, *others))


@pytest.mark.slow
def test_this_machine(monkeypatch, tmp_path):
    install(monkeypatch, [card(), card("Tesla T4", 15, (7, 5))])
    for name, value in {
        "RANK": "3",
        "NCCL_IB_DISABLE": "1",
        "HF_HOME": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "0,1",
    }.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").touch()
    findings = doctor()
    assert {"W:stale-environment", "W:fast-network-off", "W:default-config", "W:card-order"} <= faults(findings)
    assert {"torch", "bitsandbytes", "deepspeed", "compiler", "shared-memory", "host-memory", "disk", "hub"} <= {
        each["id"] for each in findings
    }
    assert ("E:torch" in faults(findings)) == (not Path("/dev/nvidiactl").exists())
    assert "Tesla T4, 15.0 GiB free, compute capability 7.5 (no bf16)" in json.dumps(findings)
    assert {name for name, _ in reported_ids(Path(machine.__file__))} - {each["id"] for each in findings} == {"driver"}


def test_a_machine_on_which_nothing_works(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.setattr(machine, "_python", lambda code: (False, "ImportError: broken"))
    monkeypatch.delenv("HF_HUB_OFFLINE")  # the hub's probe is one of those that are replaced
    assert {"E:driver", "E:torch", "E:bitsandbytes", "E:deepspeed", "W:hub"} <= faults(doctor())
