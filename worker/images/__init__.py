"""The vision tower, and the images of running jobs."""
