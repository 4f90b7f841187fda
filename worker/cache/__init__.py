"""Keeps what was computed for one job, so that the next job of the same tenant need not compute it again."""
