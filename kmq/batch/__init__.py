"""Finds the inputs, plans the outputs, and runs one job per file."""
