"""Runs encode jobs: packs their texts into steps, and turns each text's rows into a vector or a score."""
