"""bonsaiq beside llama.cpp and beside the limits of the machine. docs/performance.md describes the method."""
