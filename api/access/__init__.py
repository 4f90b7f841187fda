"""Who may ask, and for how much: keys, tenants and their limits."""
