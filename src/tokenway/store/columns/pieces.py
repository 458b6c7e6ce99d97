"""Checksums of the pieces of a `.bin`, by which a part of it is checked without the rest. They are stored."""

from __future__ import annotations

import xxhash

from tokenway.core.ragged import Array

_MOST_PIECES, _LEAST_BYTES = 128, 1 << 14
_DIGITS = 8


def piece_bytes(file_size: int) -> int:
    """The least power of two that gives at most 128 pieces, and at least 16 KiB."""
    return max(1 << (max(file_size - 1, 0) // _MOST_PIECES).bit_length(), _LEAST_BYTES)


def piece_checksums(data: bytes | Array, piece: int) -> str:
    """End to end, the first 8 hexadecimal digits of each piece's XXH3-64."""
    view = memoryview(data if isinstance(data, bytes) else data.data)
    return "".join(xxhash.xxh3_64_hexdigest(view[at : at + piece])[:_DIGITS] for at in range(0, len(view), piece))


def recorded_checksums(recorded: str, piece: int, start: int, stop: int) -> str:
    """The part of a whole file's checksums that covers the bytes from `start` to `stop`."""
    return recorded[start // piece * _DIGITS : -(-stop // piece) * _DIGITS]
