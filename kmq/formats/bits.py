"""Packs and unpacks palette indices as bit fields, most significant bit first."""

import math
from collections.abc import Iterator

import numpy as np

from kmq.arrays import UInt8Array


def round_up_bit_depth(bits: int) -> int:
    """Round `bits` up to 1, 2, 4 or 8, so that no index straddles two bytes."""
    return 1 << (bits - 1).bit_length()


def _iter_overlaps(bits: int) -> Iterator[tuple[slice, slice, int]]:
    """Yield (index slice, byte slice, left shift) for each overlap of an index and a byte."""
    period = math.lcm(bits, 8)
    for index in range(period // bits):
        for byte in range(index * bits // 8, (index * bits + bits - 1) // 8 + 1):
            shift = 8 * (byte + 1) - bits * (index + 1)
            yield slice(index, None, period // bits), slice(byte, None, period // 8), shift


def _shift_left(values: UInt8Array, shift: int) -> UInt8Array:
    """Shift `values` left by `shift` bits, or right if `shift` is negative."""
    return values * np.uint8(1 << shift) if shift >= 0 else values >> np.uint8(-shift)


def pack_rows(indices: UInt8Array, bits: int) -> UInt8Array:
    """Pack (height, width) `indices` at `bits` each, and zero-pad each row to whole bytes."""
    if bits == 8:
        return np.ascontiguousarray(indices)
    packed = np.zeros((len(indices), (indices.shape[1] * bits + 7) // 8), np.uint8)
    for index_columns, byte_columns, shift in _iter_overlaps(bits):
        shifted = _shift_left(indices[:, index_columns], shift)
        packed[:, byte_columns][:, : shifted.shape[1]] |= shifted
    return packed


def unpack_bit_fields(packed: UInt8Array, bits: int, count: int) -> UInt8Array:
    """Return the first `count` indices, of `bits` each, from the 1-D array `packed`."""
    indices = np.zeros(count, np.uint8)
    for index_columns, byte_columns, shift in _iter_overlaps(bits):
        target = indices[index_columns]
        target |= _shift_left(packed[byte_columns][: len(target)], -shift)
    indices &= (1 << bits) - 1
    return indices
