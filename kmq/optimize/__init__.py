"""Rewrites a PNG or GIF in its own format: policy, data detection, rewriting and backups."""
