"""Pillow plugin. Importing it lets `Image.open` and `Image.save` handle .kmq files."""

from dataclasses import fields
from typing import IO, Any

from PIL import Image

from kmq.api import compress
from kmq.encode.arguments import make_options
from kmq.formats.kmq import container
from kmq.formats.kmq.image_file import KmqImageFile
from kmq.limits import MAX_COLORS
from kmq.options import Options
from kmq.pipeline import compress_image

__all__ = ["KmqImageFile"]


def _get_options(image: Image.Image) -> dict[str, Any]:
    """Return the `compress` options among the keyword arguments of `Image.save`."""
    params = image.encoderinfo
    options = {field.name: params[field.name] for field in fields(Options) if field.name in params}
    if image.mode == "P" and not options.keys() & {"colors", "quality", "max_size", "palette"}:
        options["colors"] = MAX_COLORS  # keeps every colour of an indexed image
    return options


def _copy_current_frame(image: Image.Image) -> Image.Image:
    frame, params = image.copy(), image.encoderinfo
    frame.info |= {key: params[key] for key in ("icc_profile", "dpi") if key in params}
    return frame


def _save(image: Image.Image, file: IO[bytes], _name: str | bytes) -> None:
    file.write(compress(_copy_current_frame(image), **_get_options(image)).to_bytes())


def _save_all(image: Image.Image, file: IO[bytes], name: str | bytes) -> None:
    from kmq.formats.memory import from_images
    from kmq.formats.reader import read_still

    params, options, still = image.encoderinfo, _get_options(image), _copy_current_frame(image)
    images = [image, *params.get("append_images", ())]
    if len(images) == 1 and not getattr(image, "is_animated", False):
        return _save(image, file, name)
    animation = from_images(images, params.get("duration"), params.get("loop"))
    animation = animation._replace(metadata=read_still(still).metadata)
    file.write(compress_image(animation, make_options(**options)).to_bytes())


Image.register_open("KMQ", KmqImageFile, lambda prefix: prefix.startswith(container.MAGIC))
Image.register_save("KMQ", _save)
Image.register_save_all("KMQ", _save_all)
Image.register_extension("KMQ", ".kmq")
