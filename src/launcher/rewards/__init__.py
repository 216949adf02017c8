"""The user's rewards, tools and environments. They run in a process of their own, and a model's output is never run."""
