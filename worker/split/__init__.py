"""One prompt read by several workers, each taking a range of layers. docs/split-prefill.md has the whole story."""
