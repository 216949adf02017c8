"""Every name that another library does not promise to keep, in one file for each library.

Each says why it is needed and when it can go. `tests/test_compat.py` fails when one moves, and when such a name is
used anywhere else. None has a default to fall back on: a library that has moved must fail, not train otherwise.
"""
