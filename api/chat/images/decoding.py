"""From what a client sent to an upright RGB picture. Each fault is a ValueError that goes on from the part's name."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from bonsaiq.protocol.images import MAX_FILE_BYTES

MAX_PIXELS = 110_000_000
MAX_ASPECT_RATIO = 200

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};\s*base64,", re.IGNORECASE)
_INLINE_ONLY = "this server never fetches a URL or reads a file; send the image inline, as data:image/png;base64,..."
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# By EXIF's orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow refuses twice this many pixels, also in a GIF's frame. What it would only warn of is refused here.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
# An editor's history or a printer's colour profile may unpack to more than the 1 MiB that Pillow allows.
PngImagePlugin.MAX_TEXT_CHUNK = MAX_FILE_BYTES
warnings.filterwarnings("ignore", module=r"PIL\.")


def file_bytes(source: str) -> bytes:
    """`source` is a data URL, or base64 alone. The media type is ignored: clients often get it wrong."""
    if head := _DATA_URL.match(source):
        source = unquote(source[head.end() :])
    elif source.lstrip()[:5].lower() == "data:":
        raise ValueError("is a data URL without base64; write it as data:image/png;base64,...")
    elif ":" in source or "." in source:
        raise ValueError(f"names an image elsewhere, and {_INLINE_ONLY}")
    digits = source.encode().translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    if len(digits) * 3 // 4 > MAX_FILE_BYTES:
        raise ValueError(f"is an image of more than {MAX_FILE_BYTES >> 20} MiB")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise ValueError("is an image whose data is not valid base64") from None


def read_size(data: bytes) -> tuple[int, int]:
    """The width and height as stored, from the header alone."""
    with _opened(data) as image:
        width, height = image.size
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"is an image of {width}x{height} pixels; one side may be {MAX_ASPECT_RATIO} times the other")
    return width, height


def decode(data: bytes) -> Image.Image:
    """Of an animation, the first frame. What is transparent lies on white."""
    with _opened(data) as image:
        image.load()
        turn = _turn(image)
        picture = _with_8_bits(image) if image.mode.startswith("I") else image
        if picture.has_transparency_data:
            layer, picture = picture.convert("RGBA"), Image.new("RGB", picture.size, "white")
            picture.paste(layer, mask=layer)
        picture = picture if picture.mode == "RGB" else picture.convert("RGB")
        return picture if turn is None else picture.transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        yield Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError("is not a PNG, JPEG, WebP or GIF image, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise ValueError(f"is an image of more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Each of Pillow's decoders raises its own kinds.
        raise ValueError(f"is a damaged image: {str(error)[:100] or type(error).__name__}") from None


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Broken EXIF data turns nothing, so the model sees what a browser shows."""
    with suppress(Exception):
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _with_8_bits(image: Image.Image) -> Image.Image:
    """For 16-bit grey, which Pillow's own conversion would clip at 255."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
