"""A user's own `Task`, which `task.target` names."""
