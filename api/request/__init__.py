"""The fields that every dialect shares, and how they become jobs."""
