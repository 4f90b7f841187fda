"""Reads the models that embed and rerank: how they frame a text, pool its rows and score it."""
