"""One small file a command. Only this package draws tables and picks exit codes."""
