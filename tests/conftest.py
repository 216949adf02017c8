import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, settings

# Tests reach no hub. `make test` fetches the one real model beforehand.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # on a CPU, bitsandbytes would compile its functions anew for each shape

from launcher.files import locked

settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[Phase.generate],
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every process as a user's is, which takes longer")


def pytest_configure(config):
    """With more ranks than cores, gloo's thread preempts the one that it waits for, and then spins.

    Batch scheduling, and cores of its own for each test process, make collectives about three times as fast.
    """
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, every command would inherit that it is ignored
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: count] or cores)


def pytest_collection_modifyitems(config, items):
    from support.sweep import IS_SWEEP

    if left_out := [item for item in items if item.get_closest_marker("sweep") and not IS_SWEEP]:
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk the libraries' objects, for a third of a second


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def warm_start(request):
    """Commands and workers are forked from a process that has imported the libraries. See `support/warm`."""
    if request.config.getoption("--cold"):
        yield
        return
    folder = Path(__file__).parent / "support/warm"
    with (
        tempfile.TemporaryDirectory() as scratch,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        pytest.MonkeyPatch.context() as patch,
    ):
        listener.bind(address := f"{scratch}/warm")
        listener.listen()
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        server = subprocess.Popen(
            [sys.executable, "-u", folder / "server.py", str(listener.fileno())],
            env=os.environ | {"DS_ACCELERATOR": "cpu", "TRANSFORMERS_VERBOSITY": "error"},
            pass_fds=[listener.fileno()],
        )
        listener.close()  # so that a command fails at once if the server has gone
        patch.setenv("LAUNCH_TEST_WARM", address)
        yield
        server.kill()
        server.wait()


@pytest.fixture(autouse=True)
def cold_start(request, monkeypatch):
    if request.node.get_closest_marker("cold"):
        monkeypatch.delenv("LAUNCH_TEST_WARM", raising=False)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` gives a folder that `make` has filled, once for all test processes."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared"
    shared = Path(os.environ.get("LAUNCH_TEST_RUNS", shared))  # set it to keep the runs while working on assertions
    shared.mkdir(exist_ok=True)

    def made(name, make):
        with locked(shared / f"{name}.lock", wait=True):
            if not (shared / f"{name}.done").exists():
                assert not (shared / name).exists(), f"making {name} failed in an earlier test"
                (shared / name).mkdir()
                make(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return made


@pytest.fixture(scope="session")
def world(once):
    """A tiny Llama, its data, and the overrides that train it as `launcher.check.reference` does."""
    from launcher.check import reference, tiny

    rows, held_out = tiny.rows(reference.ROWS), tiny.rows(3, seed=1)

    def make(folder):
        tiny.save_model(folder / "llama")
        tiny.write_jsonl(folder / "train.jsonl", rows)
        tiny.write_jsonl(folder / "eval.jsonl", held_out)

    folder = once("world", make)
    basics = [
        f"model.name={folder / 'llama'}",
        f"data.path={folder / 'train.jsonl'}",
        f"hardware.cache_dir={folder / 'cache'}",
    ]
    arguments = [*basics, f"eval.path={folder / 'eval.jsonl'}", *reference.SETTINGS]
    return SimpleNamespace(
        folder=folder, model=folder / "llama", rows=rows, held_out=held_out, basics=basics, arguments=arguments
    )


@pytest.fixture
def shown(world):
    from support.data_files import viewer

    return viewer(world)


@pytest.fixture(scope="session")
def real_run(once, world):
    """`real_run(strategy)`: a full fine-tune of the tiny Llama through the real command."""
    from support.commands import launch

    def run(strategy):
        ranks = {"single": 1, "hsdp": 4}.get(strategy, 2)
        arguments = [
            *world.arguments,
            "method=full",
            f"strategy={strategy}",
            "hardware=cpu",
            f"hardware.devices_per_node={ranks}",
        ]

        def make(folder):
            (folder / "output.txt").write_text(launch(*arguments, f"output_dir={folder / 'run'}").out)

        return once(f"real-{strategy}", make) / "run"

    return run


@pytest.fixture(scope="session")
def faulty():
    """Overrides for the task that fails on demand."""
    target = Path(__file__).parent / "support/faulty_task.py"
    return [f"task.target={target}:Faulty", "train.global_batch_size=4", "train.lr=0.01", "train.steps=6"]


@pytest.fixture
def hold(tmp_path):
    """With `task.args.hold={hold}`, each attempt waits in its third step for a stop, until this file is removed."""
    (tmp_path / "hold").touch()
    yield tmp_path / "hold"
    (tmp_path / "hold").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def smollm():
    from huggingface_hub import try_to_load_from_cache

    name = "HuggingFaceTB/SmolLM2-135M"
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not in the cache; `make test` fetches it")
    return name


@pytest.fixture(scope="session")
def smollm_chat(once, smollm):
    """The real config and vocabulary, set up as a chat model's are, so that the tests download only one model."""
    from transformers import AutoConfig, AutoTokenizer

    template = (
        "{% set default = [] if messages[0].role == 'system' else [{'role': 'system', 'content': 'Be helpful.'}] %}"
        "{% for turn in default + messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}"
        "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )

    def make(folder):
        ends = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
        tokenizer = AutoTokenizer.from_pretrained(smollm, chat_template=template, **ends)
        tokenizer.save_pretrained(folder)
        ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in ends.items()}
        AutoConfig.from_pretrained(smollm, **ids).save_pretrained(folder)

    return once("smollm-chat", make)


@pytest.fixture
def released(tmp_path, request):
    """An environment in which `python -m launcher` is the first release, or the one that the test names."""
    from support.commands import ROOT
    from support.releases import RELEASE

    commit = getattr(request, "param", RELEASE)
    archive = subprocess.run(
        ["git", "archive", commit, "src", "conf", "recipes", "docs", "examples"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this checkout lacks commit {commit}")
    Path("released").mkdir()
    subprocess.run(["tar", "-x", "-C", "released"], input=archive.stdout, check=True)
    return os.environ | {"PYTHONPATH": str(tmp_path / "released/src")}
