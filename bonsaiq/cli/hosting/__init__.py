"""The models of one `serve`: which there are, what memory each gets, and when each is loaded."""
