"""A fair, queue-backed language-model service for CPUs."""
