"""The .kmq format, which docs/format.md specifies."""
