"""Speculative decoding. A draft is a guess at the next tokens, which one step verifies beside the last real one.

A draft stands only if the sampler draws that very token, so nothing in this package can change a reply.
"""

# With the token before them, this many fill one pass of the engine over the weights.
MAX_DRAFT_ROWS = 11
