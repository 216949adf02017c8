"""From a plan to file contents. Pure functions."""
