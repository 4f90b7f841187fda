"""HTTP itself: bodies, refusals, event streams and connections."""
