"""An RQ worker with one resident model and several slots."""
