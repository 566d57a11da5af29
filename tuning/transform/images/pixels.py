"""Decode an image as a viewer shows it."""

import io
import warnings

import numpy as np

from tuning.errors import TuningError, Unskippable, described
from tuning.limits import IMAGE_PIXELS

try:
    from PIL import Image, ImageOps, UnidentifiedImageError
except ImportError as error:
    raise Unskippable("images need Pillow. Install this package with its extra `vision`.") from error

Picture = Image.Image

# Pillow knows more formats, but for some of them it would run another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_TOO_LARGE = f"it has more pixels than the limit of {IMAGE_PIXELS:,}. Scale it down."


def decoded(data: bytes) -> Picture:
    """Decode an image file: upright, in RGB, and on white where it is transparent.

    Only the first frame of an animation is read.
    """
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > IMAGE_PIXELS:
                raise Image.DecompressionBombError
            return _in_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError as error:
        raise TuningError(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise TuningError(f"it is broken, or none of {', '.join(_FORMATS)}.") from error
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise TuningError(f"it is broken ({described(error)}).") from error


def encoded(picture: Picture) -> bytes:
    """Encode a picture that a handler has made as a PNG file, upright and in RGB."""
    file = io.BytesIO()
    _in_rgb(ImageOps.exif_transpose(picture)).save(file, "PNG")
    return file.getvalue()


def blank_image() -> bytes:
    """Return the file of a small white image."""
    return encoded(Image.new("RGB", (64, 64), "white"))


def _in_rgb(image: Picture) -> Picture:
    """Convert an image of any mode to RGB, on white where it is transparent."""
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def _in_8_bits(image: Picture) -> Picture:
    """Scale a greyscale image of integers (mode I) or floats (mode F) to 0..255. Pillow would only clip its values."""
    values = np.asarray(image, np.float32)
    if image.mode.startswith("I"):
        scale = 255 / 65535
    elif values.max() <= 1:  # These floats run from 0 for black to 1 for white.
        scale = 255
    else:
        scale = 1
    return Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
