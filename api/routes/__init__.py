"""The HTTP routes. Each module holds a `router`."""
