"""From an image's file to what a viewer shows of it: upright, in 8-bit RGB, and on white where it is transparent."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from launcher.data.media.items import Size, Unreadable
from launcher.errors import first_line

MOST_PIXELS = 2**27
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")  # none starts another program
_SIDEWAYS = (5, 6, 7, 8)
_PNG_ORIENTATION = (b"eXIf", b"profile type exif", b"Orientation")  # they may come behind the pixels

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `MOST_PIXELS` takes its place


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    too_large = Unreadable(f"has more than the {MOST_PIXELS:,} pixels that an image may have", "Scale it down.")
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if math.prod(image.size) > MOST_PIXELS:
                raise too_large
            if image.mode == "F":
                raise Unreadable("has floating-point pixels, whose range is unknown", "Save it with 8 or 16 bits.")
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise Unreadable("is not an image, or is damaged", f"These formats are read: {', '.join(_FORMATS)}.") from None
    except Unreadable:
        raise
    except Exception as error:  # each decoder has its own
        raise Unreadable(f"is damaged: {first_line(error)}", "Replace it, or remove the row.") from None


def measure(content: bytes) -> Size:
    """Its size as shown, once the file is found to be whole. For JPEG and PNG, no bitmap of that size is made."""
    with _opened(content) as image:
        size = image.size
        if image.format == "PNG" and not any(mark in content for mark in _PNG_ORIENTATION):
            image.verify()
            return size
        if image.format in ("JPEG", "MPO"):
            is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
            image.draft(None, (1, 1))  # a JPEG has no checksum, so it is read through at an eighth of its size
            image.load()
            return size[::-1] if is_sideways else size
        image.load()
        return ImageOps.exif_transpose(image).size


def within(size: Size, most_pixels: int | None) -> Size:
    if not most_pixels or math.prod(size) <= most_pixels:
        return size
    factor = math.sqrt(most_pixels / math.prod(size))
    return tuple(max(1, int(side * factor)) for side in size)


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 255
        return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8)).convert("RGB")
    if image.mode == "CMYK" and (inks := image.info.get("icc_profile")):
        return (
            ImageCms.profileToProfile(image, io.BytesIO(inks), ImageCms.createProfile("sRGB"), outputMode="RGB")
            or image
        )
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def decode(content: bytes, size: Size) -> Image.Image:
    with _opened(content) as image:
        image.load()
        shown = _in_rgb(ImageOps.exif_transpose(image))
    return shown if shown.size == size else shown.resize((size[0], size[1]))


def made_up(size: Size) -> Image.Image:
    """Red rises downwards, green to the right, and blue outwards. So no two parts of it are alike."""
    ramp = Image.linear_gradient("L")
    bands = ramp, ramp.transpose(Image.Transpose.TRANSPOSE), Image.radial_gradient("L")
    return Image.merge("RGB", bands).resize((size[0], size[1]), Image.Resampling.NEAREST)
