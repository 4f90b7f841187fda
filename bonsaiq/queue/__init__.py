"""Everything that knows how jobs, events and model cards lie in Redis."""
