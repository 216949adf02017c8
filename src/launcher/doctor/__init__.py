"""Reading launch files and logs, ours and other people's."""
