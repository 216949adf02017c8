"""Reading launch files and logs, ours and other people's. `examine` is the way in, and `machine` checks this host.

Readers (`shell`, `jobs`, `configs`, `programs`) turn files into settings that know their lines, and run nothing.
The `*_rules` judge those, and `logs` judges the rest against the catalogue in `launcher.failures`.
"""
