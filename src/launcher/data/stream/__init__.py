"""Data that is read and tokenised as the run needs it.

`shards.py` reads any part of one file. `listing.py` cuts a source's files into pieces. `blocks.py` reads those in a
seeded order, and `mixing.py` cuts steps from the blocks of all sources, in a process beside rank 0. The plan goes by
each source's first block, which `sample.py` puts into a token cache.
"""
