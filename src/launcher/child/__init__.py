"""An object in a process of its own: `client.py` calls it, and `server.py` is that process."""
