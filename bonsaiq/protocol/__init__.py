"""What API and workers say to each other, and its stored form."""
