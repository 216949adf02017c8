"""The one frozen plan, and the rules and arithmetic that derive it."""
