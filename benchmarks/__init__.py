"""Measurements that are too slow, or too dependent on the machine, for the tests. Run each with `python -m`."""
