"""Remapping: chooses a palette index for each pixel of an image."""

from kmq.parallel import get_kernel_path

__path__ = get_kernel_path(__path__)
