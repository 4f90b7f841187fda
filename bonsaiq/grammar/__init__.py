"""Front ends for GBNF and JSON Schema. They need no model."""
