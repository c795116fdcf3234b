"""GIF: one transparent palette entry, binary alpha and no colour space."""
