"""From a row, as people spell it, to what it says: a dialogue, a document or tokens."""
