"""From messages to a model's prompt, and from its output back to thought, text and calls."""
