"""Text formatting shared by the terminal output and the review page."""


def escape_unprintable(text: str) -> str:
    """Escape control characters and undecodable bytes, so `text` is safe in a terminal."""
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # surrogateescape form of a non-UTF-8 byte
        return f"\\x{ord(char) & 255:02x}"
    return char.encode("unicode_escape").decode()


def format_size_change(old_size: int, new_size: int) -> str:
    """Describe the change from `old_size` to `new_size` bytes as a percentage."""
    if new_size > old_size:
        return f"larger than the source by {new_size / max(1, old_size) - 1:.0%}"
    if new_size == old_size:
        return "no change"
    return f"{min(0.999, 1 - new_size / old_size):.1%} smaller"


def format_count(count: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith(("ory", "try")) else noun + "s"
    return f"{count:,} {noun if count == 1 else plural}"
