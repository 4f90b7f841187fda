"""The `bonsaiq` command."""
