"""DeepSpeed's buffer sizes, shared by the memory model and `ds_config.json`."""

_BUCKET = 25_000_000  # DeepSpeed's default of 500M elements would alone take 1 to 2 GiB
_FEWEST_BUCKETS = 16
_SUB_GROUP = 100_000_000


def bucket_elements(trainable: int) -> int:
    return min(trainable // _FEWEST_BUCKETS + 1, _BUCKET)


def sub_group_elements() -> int:
    """How many elements ZeRO-3 updates at a time."""
    return _SUB_GROUP
