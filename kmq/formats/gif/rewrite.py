"""Splits an existing GIF into frames and metadata, to copy, strip or rewrite it."""

import io
import re
from collections.abc import Callable
from typing import IO, NamedTuple, Self

from kmq.formats.decoded import make_truncation_error
from kmq.formats.exif import remove_xmp_geometry
from kmq.formats.gif import read as gif
from kmq.formats.gif.read import END, LOSSY_MARKER, PROFILE, XMP, Extension
from kmq.formats.gif.write import encode_application_extension
from kmq.formats.reader import translate_decoder_errors
from kmq.formats.writer import Encoded

_C2PA_IDENTIFIER = b"C2PA_GIF"
_CONTROL_BYTES = 8
# The start of a frame: an image descriptor, or a control extension before another block.
_FRAME_START = re.compile(rb"\A,.{9}|!\xf9\x04....\0[,!]", re.DOTALL)


class GifFile(NamedTuple):
    """A parsed GIF, with the same interface as `PngFile`."""

    width: int
    height: int
    header: bytes  # with the global colour table and the loop extension
    leading_extensions: tuple[Extension, ...]  # before the frames, where readers expect them
    frames: bytes
    trailing_extensions: tuple[Extension, ...]
    trailer: bytes  # bytes after the end marker

    @classmethod
    def parse(cls, file: IO[bytes]) -> Self:
        """Split `file` into its header, frames, extensions and trailer, without decoding."""
        file.seek(0)
        data = file.read()
        header, frames = bytearray(data[: gif.get_header_length(data)]), bytearray()
        leading: list[Extension] = []
        trailing: list[Extension] = []
        start = len(header)
        with translate_decoder_errors("gif"):
            for block in gif.iter_blocks(file):
                # `raw` may start with a control extension, which is not yielded separately.
                raw, start = data[start : file.tell()], file.tell()
                if isinstance(block, gif.ImageBlock):
                    frames += raw
                    continue
                frames += raw.removesuffix(block.to_bytes())
                is_after_frame = len(frames) > _CONTROL_BYTES
                if block.loop_count is not None:
                    header += block.to_bytes()
                else:
                    (trailing if is_after_frame else leading).append(block)
        if len(frames) <= _CONTROL_BYTES:
            raise make_truncation_error("GIF")
        size, trailer = gif.read_size(io.BytesIO(data)), file.read()
        return cls(*size, bytes(header), tuple(leading), bytes(frames), tuple(trailing), trailer)

    @property
    def extensions(self) -> tuple[Extension, ...]:
        return self.leading_extensions + self.trailing_extensions

    @property
    def pixel_data_size(self) -> int:
        return len(self.frames)

    @property
    def metadata_size(self) -> int:
        """The maximum number of bytes that `replace_image` adds to the new file."""
        blocks = [block.to_bytes() for block in self.extensions]
        return sum(map(len, [*blocks, encode_application_extension(LOSSY_MARKER), self.trailer]))

    @property
    def has_lossy_marker(self) -> bool:
        return any(block.application == LOSSY_MARKER for block in self.extensions)

    @property
    def has_extra_frames(self) -> bool:
        """True if frames follow the end marker. Some viewers show them: they are not metadata."""
        return bool(_FRAME_START.search(self.trailer))

    def find_skip_reason(self, strip: bool) -> str | None:
        """Return why a rewrite would damage the file, or None. `strip` allows losing metadata."""
        if self.has_extra_frames:
            return "it has more frames after its end marker"
        blocks = self.extensions
        if not strip and any(block.application.startswith(_C2PA_IDENTIFIER) for block in blocks):
            return "its C2PA manifest depends on its pixels; --strip drops it"
        return None

    def get_decodable_bytes(self, in_srgb: bool) -> bytes:
        """Return the file to decode, with its profile only if `in_srgb` (convert to sRGB)."""
        return self._join_blocks(lambda block: in_srgb)

    def replace_image(self, encoded: bytes, strip: bool, lossy: bool, in_srgb: bool) -> Encoded:
        """Return the GIF `encoded` with this file's metadata, and the marker if `lossy`.

        `in_srgb` means that its pixels were converted to sRGB, so the profile is dropped. `strip`
        is unused: `self` is then parsed from `strip_metadata`, so nothing is left to remove.
        """
        replacement = GifFile.parse(io.BytesIO(encoded))
        merged = self._replace(header=replacement.header, frames=replacement.frames)
        if (replacement.width, replacement.height) != (self.width, self.height):
            merged = merged._replace(
                leading_extensions=tuple(map(_remove_geometry, self.leading_extensions)),
                trailing_extensions=tuple(map(_remove_geometry, self.trailing_extensions)),
            )
        data = merged._join_blocks(lambda block: not (in_srgb and block.application == PROFILE))
        marker = encode_application_extension(LOSSY_MARKER) if lossy else b""
        return Encoded(data.removesuffix(END) + marker + END + self.trailer)

    def strip_metadata(self, in_place: bool) -> bytes | None:
        """Return the file without metadata, or None if it has none or would lose frames."""

        def is_needed(block: Extension) -> bool:
            return block.application in (PROFILE, LOSSY_MARKER)

        is_stripped = not self.trailer and all(map(is_needed, self.extensions))
        loses_frames = in_place and self.has_extra_frames
        return None if is_stripped or loses_frames else self._join_blocks(is_needed)

    def _join_blocks(self, should_keep: Callable[[Extension], bool]) -> bytes:
        leading, trailing = (
            b"".join(block.to_bytes() for block in blocks if should_keep(block))
            for blocks in (self.leading_extensions, self.trailing_extensions)
        )
        # Extensions require GIF89a.
        header = b"GIF89a" + self.header[6:] if leading or trailing else self.header
        return b"".join([header, leading, self.frames, trailing, END])


def _remove_geometry(block: Extension) -> Extension:
    """Blank the dimensions in XMP, which is stored raw before a descending ramp of byte values."""
    if block.application == XMP and block.blocks.endswith(b"\3\2\1\0\0"):
        return block._replace(blocks=remove_xmp_geometry(block.blocks))
    return block
