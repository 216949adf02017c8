"""Which fusions a plan asks for. The workers still prove each one."""

from collections.abc import Iterable

from launcher.kernels.fused import FUSIONS
from launcher.mesh import Preset
from launcher.spec.schema import DeviceType, Spec


def planned_fusions(spec: Spec, device_type: DeviceType, preset: Preset, usable: Iterable[str]) -> tuple[str, ...]:
    speed = spec.speed
    chosen = [kind for kind in FUSIONS if kind.name in usable and speed.fused is not False]
    if device_type == "cpu" and speed.fused == "auto":  # compiling takes minutes there, and saves little
        chosen = [kind for kind in chosen if not kind.compiles]
    left_out = {
        # These fuse a block's kernels themselves.
        *(("norms", "RoPE", "gated MLP", "LoRA") if speed.compile else ()),
        *(("norms", "RoPE", "gated MLP") if speed.liger else ()),
        *(("LoRA",) if preset.zero_stage == 3 else ()),  # it gathers a weight only when that weight's module is called
        *(("attention",) if device_type == "cpu" else ()),  # FlexAttention has no backward pass there
    }
    return tuple(kind.name for kind in chosen if kind.name not in left_out)
