"""Training on what the model samples itself.

In each step, a source in `sources/` has an engine in `engines/` sample the step's prompts, each rank its own. All ranks
then have all rollouts, and the loop deals them out as it does any examples.
"""
