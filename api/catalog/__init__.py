"""The names that a request may ask for: models and presets."""
