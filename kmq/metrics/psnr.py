# cython: infer_types=True
"""Sum of squared errors between two RGBA images, for PSNR."""

from __future__ import annotations

import cython
from cython.cimports.kmq.metrics.blocks import PixelReader
from cython.cimports.libc.string import memcmp

from kmq.image import PaletteImage, RgbaImage


def sum_squared_error(source: RgbaImage, result: RgbaImage | PaletteImage, rows: slice) -> float:
    """Return the total over `rows` and RGB, averaged over a black and a white background."""
    source_reader, result_reader = PixelReader(source), PixelReader(result)
    p = cython.declare("unsigned int[256]")
    q = cython.declare("unsigned int[256]")
    top: cython.int = rows.start
    bottom: cython.int = rows.stop
    total: cython.double = 0
    with cython.nogil:
        for y in range(top, bottom):
            for left in range(0, source_reader.width, 256):
                count = min(256, source_reader.width - left)
                source_reader.read_row(y, left, count, p)
                result_reader.read_row(y, left, count, q)
                subtotal: cython.longlong = 0
                for x in range(count if memcmp(p, q, 4 * count) else 0):
                    p_alpha: cython.int = p[x] >> 24
                    q_alpha: cython.int = q[x] >> 24
                    for c in range(0, 24, 8):
                        black: cython.int = p_alpha * cython.cast(cython.uchar, p[x] >> c)
                        black -= q_alpha * cython.cast(cython.uchar, q[x] >> c)
                        white: cython.int = black + 255 * q_alpha - 255 * p_alpha
                        subtotal += cython.cast(cython.longlong, black) * black
                        subtotal += cython.cast(cython.longlong, white) * white
                total += subtotal
    return total / (2 * 255**2)
