"""Pictures for tests, and chats that hold them. The only font is the one inside Pillow."""

import base64
import io

import numpy as np
from PIL import ExifTags, Image, ImageDraw

WORD = "GARDEN"


def word():
    picture = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(picture).text((320, 80), WORD, "black", anchor="mm", font_size=80)
    return picture


def shapes():
    picture = Image.new("RGB", (640, 160), "white")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((60, 20, 180, 140), "red")
    draw.rectangle((260, 20, 380, 140), "blue")
    draw.polygon([(460, 140), (520, 20), (580, 140)], "green")
    return picture


def landscape():
    picture = Image.new("RGB", (640, 160), (110, 170, 240))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 110, 640, 160), (50, 150, 50))
    draw.ellipse((520, 10, 570, 60), "yellow")
    draw.rectangle((200, 70, 290, 125), (235, 220, 190))
    draw.polygon([(185, 70), (245, 25), (305, 70)], (170, 40, 30))
    draw.rectangle((235, 90, 255, 125), (90, 50, 20))
    return picture


def noise(width, height, seed=0):
    """Coarse enough to outlast resizing."""
    cells = np.random.default_rng(seed).integers(0, 256, (-(-height // 3), -(-width // 3), 3), np.uint8)
    return Image.fromarray(cells.repeat(3, 0).repeat(3, 1)[:height, :width])


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_a_camera_saves(picture):
    """A JPEG that lies on its side, and says so."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(picture.transpose(Image.Transpose.ROTATE_90), "JPEG", quality=95, exif=exif)


def encoded(file):
    return base64.b64encode(file if isinstance(file, bytes) else saved(file)).decode()


def image_part(file, **fields):
    """As OpenAI's chat takes it. `file` is a picture, or a file's bytes."""
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(file)}", **fields}}


def chat(*content):
    """One message of the user, from texts, pictures, files and parts."""

    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return item if isinstance(item, dict) else image_part(item)

    return [{"role": "user", "content": [*map(part, content)]}]


def smolvlm_questions():
    return {
        "word": [saved(word()), "What word is this?"],
        "shapes": ["Name the shapes and their colours.", saved(shapes())],
        "photo": [as_a_camera_saves(landscape()), "What does this picture show?"],
    }


def two_pictures():
    """For the tiny Qwen models, whose tokens are 8 pixels a side. The first is stretched, and the second is tall."""
    return [
        "Compare ",
        saved(noise(30, 13, 1)),
        " with ",
        saved(noise(45, 99, 2)),
        " and say which is the brighter one.",
    ]


# Widths and heights, whose resized pixels are recorded.
SIZES = [(640, 480), (700, 700), (333, 1001), (2500, 90), (31, 47), (1280, 720), (200, 100), (1920, 1080), (48, 80)]
