"""Ways to restrict which token may come next."""
