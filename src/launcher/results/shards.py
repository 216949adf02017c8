"""An export's weights: the base's own tensors under their own keys, with the trained ones replaced.

Whatever transformers has no place for, such as a multi-token prediction head, thus stays. They are written a shard
at a time, so the RAM that it takes does not depend on the number of layers.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from launcher.compat.transformers import dot_natural_key, revert_weight_conversion
from launcher.models.classifiers import SCORE
from launcher.models.fp32_weights import exact_names
from launcher.models.loading.prequantized import stored_format
from launcher.models.loading.read_ahead import release_pages
from launcher.models.loading.stored import Source
from launcher.models.vocabulary import vocabulary_size, with_rows
from launcher.plan.estimate.memory import SHARD_BYTES
from launcher.results.trained import TrainedModel, read

_FOR_QUANTIZED_KERNELS = re.compile(r".*\.(input_scale(_ub)?|activation_scale|weight_format|[kv]_scale)")
_BY_TOKEN = re.compile(r".*(embed_tokens|head)\.weight")


class ExportedTensors:
    """Iterate over it for each key and tensor of an export. Each is worked out only when its turn comes."""

    def __init__(self, trained: TrainedModel, dtype: torch.dtype) -> None:
        self.trained, self.dtype, self.base = trained, dtype, trained.blueprint.base
        self.exact = exact_names(self.base) | {name for name, _ in self.base.named_buffers()}
        sizes: Counter[torch.dtype] = Counter()
        for each in trained.stored.values():
            sizes[each.dtype] += each.shape.numel()
        self.usual_dtype = sizes.most_common(1)[0][0]

    def _dtype(self, key: str, names: Iterable[str] = ()) -> torch.dtype:
        """A base that keeps a few tensors in fp32 among 16-bit ones means them to be so."""
        stored = self.trained.stored[key].dtype
        if not stored.is_floating_point:
            return stored
        is_exact = stored == torch.float32 != self.usual_dtype or not self.exact.isdisjoint(names)
        return torch.float32 if is_exact else self.dtype

    def _added(self) -> list[str]:
        """Weights that the base's files lack."""
        trained = self.trained
        if not trained.blueprint.head.predicts_tokens:
            names = [f"{SCORE}.weight", trained.input_name]
        else:
            names = [trained.input_name, trained.head_name] if trained.unties_head else []
        return [name for name in names if name not in trained.in_files]

    def _of(self, source: Source) -> dict[str, Tensor]:
        trained = self.trained
        is_token_head = all(name.startswith(trained.head_name.removesuffix("weight")) for name in source.weights)
        if not trained.blueprint.head.predicts_tokens and is_token_head:
            return {}
        dtype = self._dtype(source.keys[0], source.weights)
        if any(map(trained.is_changed, source.weights)):
            return source.as_stored({name: trained.weight(name, dtype) for name in source.weights})
        return {key: read(trained.stored[key]).to(dtype) for key in source.keys}

    def _unknown(self, key: str) -> Tensor:
        value = read(self.trained.stored[key])
        # A multi-token prediction head may have embeddings of its own, whose size the config gives too.
        if _BY_TOKEN.fullmatch(key) and value.ndim == 2 and len(value) == vocabulary_size(self.base):
            value = with_rows(value, self.trained.rows)
        return value.to(self._dtype(key))

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        trained, added = self.trained, self._added()
        # transformers 4 takes files with bare keys, such as GPT-2's, for a model that has no head.
        bare = (
            {name.removeprefix(f"{self.base.base_model_prefix}."): name for name in trained.in_files} if added else {}
        )
        by_key = {key: source for source in trained.sources for key in source.keys}
        is_quantized = stored_format(trained.blueprint.own_config)
        for key in sorted(trained.stored, key=dot_natural_key):
            if source := by_key.get(key):
                tensors = self._of(source) if key == source.keys[0] else {}
                yield from ((bare.get(own, own), value) for own, value in tensors.items())
            elif key not in added and not (is_quantized and _FOR_QUANTIZED_KERNELS.fullmatch(key)):
                yield key, self._unknown(key)
        for name in added:
            yield from revert_weight_conversion(trained.model, {name: trained.weight(name, self.dtype)}).items()


def write_shards(tensors: ExportedTensors, target: Path) -> None:
    files: list[list[str]] = []
    shard, held, total = dict[str, Tensor](), 0, 0

    def flush() -> None:
        save_file(shard, target / f"shard-{len(files)}", metadata={"format": "pt"})
        files.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        if shard and held + tensor.nbytes > SHARD_BYTES:
            flush()
            held = 0
        shard[key] = tensor.clone(memory_format=torch.contiguous_format)  # it may be a view of a file, or of another
        held, total = held + tensor.nbytes, total + tensor.nbytes
        release_pages()
    flush()
    names = [f"model-{number:05d}-of-{len(files):05d}.safetensors" for number in range(1, len(files) + 1)]
    for number, name in enumerate(names if len(files) > 1 else ["model.safetensors"]):
        (target / f"shard-{number}").rename(target / name)
    if len(files) > 1:
        places = {key: name for name, keys in zip(names, files, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (target / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
