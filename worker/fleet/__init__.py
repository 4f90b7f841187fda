"""The half of a worker that talks to Redis."""
