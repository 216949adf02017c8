"""The public Task protocol and the built-in tasks."""
