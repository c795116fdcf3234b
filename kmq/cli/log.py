"""Prints the package's log to stderr, for --verbose."""

import logging

from kmq.parallel import current_input
from kmq.text import escape_unprintable

_logger = logging.getLogger("kmq")


class _InputFormatter(logging.Formatter):
    """Names the input in each line, since the lines of parallel jobs interleave."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_unprintable(f"{current_input.get()}: {record.getMessage()}")


def enable_logging() -> None:
    if not is_logging():  # a forked worker inherits the handler
        handler = logging.StreamHandler()
        handler.setFormatter(_InputFormatter())
        _logger.addHandler(handler)
        _logger.setLevel(logging.INFO)


def is_logging() -> bool:
    return bool(_logger.handlers)
