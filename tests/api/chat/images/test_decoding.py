"""Files as cameras, editors and clients make them."""

import base64
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from bonsaiq.api.chat.images import decoding
from bonsaiq.api.chat.images.decoding import decode, file_bytes, read_size
from tests.support.pictures import noise, saved

PICTURE = noise(24, 15)
RED, WHITE = (255, 0, 0), (255, 255, 255)


def pixels(file):
    return np.asarray(decode(file)).astype(int)


def png_header(width, height):
    """It claims that size, and holds no pixels."""
    chunks = [b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0), b"IDAT", b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
def test_lossless_files_keep_their_pixels(kind):
    assert np.array_equal(pixels(saved(PICTURE, kind, lossless=True)), PICTURE)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_a_picture_upright(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = decode(saved(PICTURE, kind))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    assert np.array_equal(pixels(saved(PICTURE, kind, exif=exif)), ImageOps.exif_transpose(stored))


def test_a_png_may_have_megabytes_of_packed_metadata():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Raw profile type xmp", "<rdf:li/>" * 400_000, zip=True)
    assert np.array_equal(pixels(saved(PICTURE, pnginfo=notes, icc_profile=bytes(3 << 20))), PICTURE)


def test_broken_exif_turns_nothing():
    assert np.array_equal(pixels(saved(PICTURE, exif=b"Exif\0\0nonsense")), PICTURE)


@pytest.mark.parametrize(
    ("picture", "kind", "options", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, WHITE),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "WEBP", {"lossless": True}, (255, 127, 127)),
        (Image.new("LA", (4, 4), (0, 51)), "PNG", {}, (204, 204, 204)),
        (Image.new("RGB", (4, 4), RED), "PNG", {"transparency": RED}, WHITE),
        (Image.new("RGB", (4, 4), RED).quantize(), "PNG", {}, RED),
        (Image.new("RGB", (4, 4), RED).quantize(), "GIF", {"transparency": 0}, WHITE),
        (Image.new("1", (4, 4), 1), "PNG", {}, WHITE),
        (Image.new("L", (4, 4), 90), "JPEG", {}, (90, 90, 90)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {}, RED),
        (Image.new("I;16", (4, 4), 0x4080), "PNG", {}, (64, 64, 64)),
        (Image.new("I;16", (4, 4), 0x4080), "PNG", {"transparency": 0x4080}, WHITE),
        (Image.new("RGB", (4, 4), RED), "GIF", {"save_all": True, "append_images": [Image.new("RGB", (4, 4))]}, RED),
        (Image.new("RGB", (4, 4), RED), "MPO", {"save_all": True, "append_images": [Image.new("RGB", (2, 2))]}, RED),
    ],
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(picture, kind, options, colour):
    assert np.abs(pixels(saved(picture, kind, **options)) - colour).max() <= 1


def test_base64_as_clients_write_it():
    file = saved(PICTURE) + b"\xff" * 4
    plain = base64.b64encode(file).decode()
    wrapped = base64.encodebytes(file).decode().replace("\n", "\r\n")
    for digits in (plain, plain.rstrip("="), wrapped, base64.urlsafe_b64encode(file).decode()):
        for head in ("", "data:image/png;base64,", " DATA:image/jpeg;charset=utf-8;BASE64,", "data:;base64,"):
            assert file_bytes(head + digits) == file
    assert file_bytes("data:image/png;base64," + quote(plain, safe="")) == file


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("file:///cat.png", "never fetches a URL"),
        ("cat.png", "never fetches a URL"),
        ("data:image/svg+xml,<svg/>", "without base64"),
        ("data:image/png;base64,AA!A", "not valid base64"),
        ("data:image/png;base64,AAAé", "not valid base64"),
        ("A" * 200, "more than 0 MiB"),
    ],
)
def test_what_is_no_inline_file(source, cause, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 100)
    with pytest.raises(ValueError, match=cause):
        file_bytes(source)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (saved(PICTURE, "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (png_header(10_489, 10_488), "more than 110,000,000 pixels"),
        (png_header(2**31 - 1, 2**31 - 1), "more than 110,000,000 pixels"),
        (png_header(201, 1), "one side may be 200 times the other"),
    ],
    ids=range(5),
)
def test_the_header_alone_refuses(file, cause):
    with pytest.raises(ValueError, match=cause):
        read_size(file)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_largest_size_passes():
    assert read_size(png_header(11_000, 10_000)) == (11_000, 10_000)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_decoded_or_refused_and_half_a_file_is_refused(kind):
    file, rng = saved(noise(60, 60), kind), random.Random(0)
    with pytest.raises(ValueError, match="damaged"):
        decode(file[: len(file) // 2])
    for _ in range(60):
        broken = bytearray(file)
        broken[rng.randrange(40, len(file))] = rng.randrange(256)
        try:
            assert decode(bytes(broken)).mode == "RGB"
        except ValueError as error:
            assert "damaged" in str(error)
