"""What the user asked for: recipe, hardware and overrides, composed and validated."""
