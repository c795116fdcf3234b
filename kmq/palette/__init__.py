"""Palette stage: histograms, palette generation, fixed palettes and palette files."""

from kmq.parallel import get_kernel_path

__path__ = get_kernel_path(__path__)
