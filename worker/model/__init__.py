"""A model in this process: its memory plan, its loading and the engine's handle."""
