"""The fast path: attention over packed sequences, the chunked loss, and fused kernels."""
