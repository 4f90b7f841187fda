"""The HTTP dialects. Each module reads one kind of request and renders the one event stream in its own shape."""
