"""A deflate (RFC 1951) encoder that is fast on the long runs of indexed images."""
