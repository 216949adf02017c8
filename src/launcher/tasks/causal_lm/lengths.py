"""The examples' length against what the model was made for."""

import math
from typing import Any

from launcher.errors import Refusal
from launcher.spec.schema import Spec

_STRETCHING = ("linear", "dynamic", "yarn")


def _positions(config: Any) -> int | None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def _rope(config: Any) -> dict[str, Any]:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("full_attention") or rope


def unscaled_length(config: Any) -> int:
    """Up to here, frequencies that follow the length stay as they are."""
    return int(_rope(config).get("original_max_position_embeddings") or _positions(config) or 0)


def _reach(own: Any, changed: Any) -> int:
    """The model's own positions, or as far as the scaling stretches them. A larger limit alone teaches it nothing."""
    positions, rope = _positions(own) or 0, _rope(changed)
    if rope.get("rope_type") == _rope(own).get("rope_type") == "llama3":  # its factor is not the ratio of lengths
        return max(positions, int(positions * rope["factor"] / _rope(own)["factor"]))
    if rope.get("rope_type") in _STRETCHING and (rope != _rope(own) or "original_max_position_embeddings" in rope):
        stretched = (rope.get("factor") or 1) * rope.get("original_max_position_embeddings", positions)
        return max(positions, int(stretched))
    return positions


def _scaling_for(own: Any, longest: int) -> str:
    """A model that was trained with a kind of scaling keeps it: another would undo what it has learnt."""
    rope, stretch = _rope(own), math.ceil(longest / (_reach(own, own) or longest))
    if rope.get("rope_type") in (*_STRETCHING, "llama3"):
        return f"model.config.rope_parameters.factor={(rope.get('factor') or 1) * stretch:g}"
    return f"model.config.rope_parameters.rope_type=yarn model.config.rope_parameters.factor={stretch}"


def length_warnings(spec: Spec, own: Any, changed: Any, longest: int) -> list[str]:
    """`own` is the model's config, and `changed` has `model.config`. Refuses where positions would run out."""
    limit, name = _positions(changed), spec.model.name
    if not limit:
        return []
    if not _rope(changed):
        if longest > limit:
            raise Refusal(
                f"examples have up to {longest:,} tokens, and {name} has positions for {limit:,}.",
                f"Use data.max_length={limit}.",
            )
        return []
    if longest > (reach := _reach(own, changed)):
        scaled = "" if reach == _positions(own) else " with its RoPE scaling"
        return [
            f"Examples have up to {longest:,} tokens, and {name} was made for {reach:,}{scaled}. To stretch its "
            f"positions, add {_scaling_for(own, longest)} model.config.max_position_embeddings={longest}."
        ]
    if longest > limit and spec.model.config:
        return [
            f"The result's config will give its limit as {limit:,} tokens, which some servers enforce. "
            f"Add model.config.max_position_embeddings={longest}."
        ]
    return []
