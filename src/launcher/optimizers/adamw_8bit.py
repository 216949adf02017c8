"""bitsandbytes' AdamW, with its moments in 8 bits."""

from typing import Any

from launcher.optimizers.base import EXACT_STATE, Optimizer


def with_exact_groups(kind: Any) -> Any:
    """bitsandbytes' own overrides go by tensor, and ZeRO replaces a group's tensors with one of its own."""

    class WithExactGroups(kind):
        def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> Any:
            return super().get_config(gindex, pindex, group) | ({"optim_bits": 32} if group.get(EXACT_STATE) else {})

    return WithExactGroups


class AdamW8bit(Optimizer):
    """bitsandbytes' AdamW, whose moments are quantised in blocks."""

    opaque_format = "8-bit"
    can_offload = False
    largest_tensor = 2**31 - 1  # its kernels index with 32 bits
    cpu_scratch_bytes = 5 * 4  # fp32 copies of the weights, the gradient, both moments and the update
    variation = "8-bit optimizer state, which is rounded in blocks that follow the shards"

    def build(self, groups: list[dict[str, Any]], betas: tuple[float, float]) -> Any:
        from bitsandbytes import optim

        return with_exact_groups(optim.AdamW8bit)(groups, lr=0.0, betas=betas)

    def state_bytes(self, elements: int, exact_elements: int, element_bytes: int) -> float:
        # Small tensors and embeddings keep fp32 moments. The others take two bytes, and two scales for each 256.
        return 8 * exact_elements + (2 + 8 / 256) * (elements - exact_elements)
