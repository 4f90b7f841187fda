"""HTTP dialects over one `Generation` type and one event stream."""
