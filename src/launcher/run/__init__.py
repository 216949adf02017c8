"""The run folder, and starting, watching and stopping the processes that fill it."""
