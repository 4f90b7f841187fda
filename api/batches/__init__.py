"""OpenAI's Batches: a stored file of requests, fed to the background class as the queue drains."""
