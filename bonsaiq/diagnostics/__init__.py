"""Measures and checks a model on this machine, outside any service."""
