"""From the images in a request to tokens and tiles."""
