"""GBNF, the grammar dialect of llama.cpp: from text to a checked tree."""
