"""Atomic file writes that never grant more access than the source file has."""

from kmq.files.atomic import remove_temporary_files, write_atomically

__all__ = ["remove_temporary_files", "write_atomically"]
