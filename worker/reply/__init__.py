"""How one reply's tokens are chosen: sampling, constraints and stops."""
