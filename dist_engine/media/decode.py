"""From a file as people save it to the upright RGB image that a viewer would show."""

import io
import warnings

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from dist_engine.media.files import BadImage

MAX_PIXELS = 120_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
# A longer image is widened with white. Qwen's processor refuses more, and the others would leave it no row of pixels.
_MAX_ASPECT_RATIO = 200
_WHITE = (255, 255, 255)
# By EXIF's orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on a mistyped one.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(content: bytes) -> Image.Image:
    """Of an animation, return the first frame."""
    too_large = BadImage(f"has more than {MAX_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            image.load()
            return as_rgb(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadImage("is no JPEG, PNG, WebP, GIF or BMP file") from None
    except (OSError, ValueError, SyntaxError, EOFError):  # whose texts can hold the decoder's memory addresses
        raise BadImage("is damaged or cut off") from None


def as_rgb(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise BadImage("has no pixels")
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation in _TO_UPRIGHT:
        image = image.transpose(_TO_UPRIGHT[orientation])
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip and not scale
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    return _not_too_long(image.convert("RGB"))


def _not_too_long(image: Image.Image) -> Image.Image:
    longest = max(image.size)
    if longest <= _MAX_ASPECT_RATIO * min(image.size):
        return image
    image.thumbnail((_MAX_ASPECT_RATIO * 256,) * 2)  # so that the white adds few pixels
    shortest = -(-max(image.size) // _MAX_ASPECT_RATIO)
    canvas = Image.new("RGB", (max(image.width, shortest), max(image.height, shortest)), _WHITE)
    canvas.paste(image)
    return canvas
