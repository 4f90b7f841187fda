"""Vision towers, from an mmproj GGUF file or a checkpoint. A file each, listed in `attach.py`."""
