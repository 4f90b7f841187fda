"""Finding, fetching and reading model files."""
