"""Markdown for the web page: from a model's text to a tree of plain elements."""
