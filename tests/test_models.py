"""Finding and loading models."""

import http.server
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

from launcher.check import tiny
from launcher.errors import Refusal
from launcher.models.blocks import find_blocks
from launcher.models.config import read_config
from launcher.models.loading.deferred import materialise
from launcher.models.loading.load import load_mapped
from launcher.models.loading.place import Placement

from support.commands import launch, refused
from support.sweep import in_sweep


def mapped_ranges(file):
    lines = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(file) in line]
    return [range(*(int(edge, 16) for edge in line.split("-"))) for line in lines]


def test_no_rank_reads_more_than_one_block_before_it_is_sharded(tmp_path):
    tiny.save_model(tmp_path, "gemma2", dtype=torch.bfloat16)
    model = load_mapped(tmp_path, read_config(tmp_path, False), torch.float32, False)
    ranges, blocks, copied = mapped_ranges(tmp_path / "model.safetensors"), list(find_blocks(model).values()), []

    def in_ram():
        return {name for name, each in model.named_parameters() if not any(each.data_ptr() in span for span in ranges)}

    assert in_ram() == set()
    Placement(torch.device("cpu"), torch.float32, torch.float32).apply(
        model, blocks, lambda *_: copied.append(in_ram())
    )
    assert {name.rsplit(".", 2)[0][:14] for name in copied[0]} == {"model.layers.0"}
    assert len(copied[-1]) == len(list(model.parameters()))
    ids = torch.tensor([[1, 50, 60, 70]])
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(model.eval()(ids).logits, stock(ids).logits, atol=0, rtol=0)


def test_missing_weights_are_refused_rather_than_made_up(tmp_path):
    file = tiny.save_model(tmp_path) / "model.safetensors"
    save_file(
        {name: each.clone() for name, each in load_file(file).items() if name != "lm_head.weight"},
        file,
        {"format": "pt"},
    )
    with pytest.raises(Refusal, match=r"no weights for lm_head\.weight"):
        load_mapped(tmp_path, read_config(tmp_path, False), torch.float32, False)


@pytest.mark.parametrize("layout", ["shards", "pickle"])
def test_other_layouts_of_the_files(layout, tmp_path):
    stock = AutoModelForCausalLM.from_config(tiny.config("mixtral", tie_word_embeddings=True))
    stock.save_pretrained(tmp_path, max_shard_size="20KB" if layout == "shards" else "1GB")
    if layout == "pickle":
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    model = load_mapped(tmp_path, read_config(tmp_path, False), torch.float32, False)
    materialise(model.parameters())
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    cut_short = next(tmp_path.glob("*.bin" if layout == "pickle" else "*.index.json"))
    cut_short.with_name("new").write_bytes(cut_short.read_bytes()[:99])
    cut_short.with_name("new").replace(cut_short)
    with pytest.raises(Refusal, match=f"cannot read .*{cut_short.name}"):
        load_mapped(tmp_path, read_config(tmp_path, False), torch.float32, False)


def test_a_model_that_sees_its_targets_is_refused():
    tiny.config("bert").save_pretrained("encoder")
    assert "Set is_decoder" in refused("plan", "model.name=encoder", "data.max_length=16")


def test_blocks_are_found_without_names():
    shared = nn.Linear(2, 2)
    model = nn.ModuleDict(
        {
            "encoder": nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 2),
            "reused": nn.ModuleList([shared, shared]),
            "head": nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 1)),
        }
    )
    assert list(find_blocks(model)) == ["encoder.layers.0", "encoder.layers.1"]


def test_remote_code_runs_only_when_asked(world, tmp_path):
    folder = Path(shutil.copytree(world.model, tmp_path / "model"))
    (folder / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}')
    (folder / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "model.trust_remote_code=true" in refused("plan", f"model.name={folder}")
    refused(*world.basics, f"model.name={folder}")
    assert not (tmp_path / "ran").exists()


def test_local_folders_that_are_not_models(world, tmp_path):
    assert "no model folder" in refused(*world.basics, "model.name=./nowhere")
    assert "has no config.json" in refused(*world.basics, f"model.name={tmp_path}")
    tiny.config(quantization_config={"quant_method": "gptq", "bits": 4}).save_pretrained("quantised")
    assert "already quantised" in refused("plan", "model.name=quantised")
    shutil.copytree(world.model, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "no whole set of weights" in refused(*world.basics, "model.name=bare")


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403 if "meta-llama" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "meta-llama" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "told"),
    [
        ("recipe=qlora_llama7b", "Accept its licence at https://huggingface.co/meta-llama/Llama-2-7b-hf"),
        in_sweep("model.name=no/such", "Check the spelling"),
    ],
)
def test_gated_or_missing_model_says_how_to_get_it(argument, told, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "*",
        }
        message = launch(argument, "hardware=cpu", expect=2, env=os.environ | hub).err
        server.shutdown()
    assert told in message
    assert "model.name=/path/to/folder" in message
