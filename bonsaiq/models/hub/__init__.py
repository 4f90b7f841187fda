"""Models by name, from the Hugging Face Hub and its cache."""
