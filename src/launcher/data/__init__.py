"""From files to a token cache, and which example goes to which step, rank and micro-batch."""
