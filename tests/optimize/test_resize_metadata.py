"""After a resize in place, no metadata describes the old dimensions or resolution."""

import struct
import zlib
from xml.etree import ElementTree

import pytest
from helpers import encode_image, insert_chunks, make_screenshot, parse_chunks, to_rgba, write_file
from PIL import Image

import kmq

ORIGINAL = make_screenshot()  # 300×120
XMP = b"""<x xmlns:exif="e" xmlns:tiff="t" tiff:XResolution="144/1" tiff:Make='Camera'>
<exif:PixelXDimension>300</exif:PixelXDimension><exif:UserComment>Note</exif:UserComment></x>"""


def make_exif(byte_order):
    exif = Image.Exif()
    exif.endian = byte_order
    exif.update({256: 300, 257: 120, 271: "Camera", 282: 144.0, 283: 144.0, 296: 2})
    exif[0x8769] = {0xA002: 300, 0xA003: 120, 0x9214: (200, 100, 40, 20), 0x927C: b"maker note"}
    return exif.tobytes()


def resize_in_place(data, name="a.png", **options):
    path = write_file(name, data)
    (report,) = kmq.compress_files(path, in_place=True, resize="150x", indexed=True, **options)
    assert (report.status, report.width, report.source_width) == ("written", 150, 300)
    return path


def assert_xmp_has_no_geometry(xmp):
    root = ElementTree.fromstring(xmp)
    assert (root.attrib, [child.text for child in root]) == ({"{t}Make": "Camera"}, ["Note"])


@pytest.mark.parametrize("quality", [None, 100])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("container", ["eXIf", "raw profile"])
def test_exif_is_rescaled_and_other_tags_are_preserved(tmp_cwd, container, byte_order, quality):
    data = make_exif(byte_order)
    profile = zlib.compress(b"\nexif\n%8d\n%s\n" % (len(data), data.hex().encode()))
    chunk = (b"eXIf", data[6:])
    if container != "eXIf":
        chunk = (b"zTXt", b"Raw profile type exif\0\0" + profile)
    exif = Image.open(resize_in_place(insert_chunks(ORIGINAL, chunk), quality=quality)).getexif()
    assert [exif[tag] for tag in (256, 257, 282, 283, 271)] == [150, 60, 72, 72, "Camera"]
    expected = {0xA002: 150, 0xA003: 60, 0x9214: (100, 50, 20, 10), 0x927C: b"maker note"}
    assert exif.get_ifd(0x8769) == expected


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("length", range(0, 160, 13))
def test_truncated_exif_keeps_its_length(tmp_cwd, length):
    path = resize_in_place(insert_chunks(ORIGINAL, (b"eXIf", make_exif(">")[6:][:length])))
    assert len(parse_chunks(path.read_bytes())[b"eXIf"]) == length


def test_geometry_chunks_and_xmp_properties_are_dropped(tmp_cwd):
    chunks = {
        b"sCAL": b"\x010.5\x000.5",
        b"oFFs": struct.pack(">iiB", 10, 10, 0),
        b"vpAg": struct.pack(">IIB", 300, 120, 0),
        b"tEXt": b"exif:PixelXDimension\x00300",
        b"iTXt": b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP),
    }
    path = resize_in_place(insert_chunks(ORIGINAL, *chunks.items()))
    assert chunks.keys() & parse_chunks(path.read_bytes()).keys() == {b"iTXt"}
    assert_xmp_has_no_geometry(Image.open(path).info["xmp"])


def test_gif_xmp_properties_are_dropped(tmp_cwd):
    head, trailer = b"!\xff\x0bXMP DataXMP", b"\1" + bytes(range(255, -1, -1)) + b"\0"
    data = encode_image(to_rgba(ORIGINAL)[..., :3], "GIF")[:-1] + head + XMP + trailer + b";"
    resized = resize_in_place(data, "a.gif").read_bytes()
    assert_xmp_has_no_geometry(resized.partition(head)[2].partition(trailer)[0])
