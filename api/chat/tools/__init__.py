"""Tool calls: what a request offers, the grammar that holds a call to its schema, and the parser of calls."""
