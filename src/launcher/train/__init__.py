"""The worker. It reads only the plan."""
