"""The cache's second tier: pages and states in a folder or on S3, which outlive a worker and serve all others."""
