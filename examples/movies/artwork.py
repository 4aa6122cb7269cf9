"""Invented films, and a poster for each that is about as large as a real one."""

import colorsys
import io
import itertools
import math
import random

from PIL import Image, ImageDraw, ImageFont, ImageOps

ADJECTIVES = "silent last crimson hollow distant electric paper winter golden midnight".split()  # noqa: SIM905
NOUNS = "harbor orbit frontier summit garden signal voyage empire meridian tide".split()  # noqa: SIM905
# One poster in 25 is over 1 MiB, which memcached would refuse.
LARGE_EVERY = 25


def films() -> list[str]:
    return [f"the-{adjective}-{noun}" for adjective, noun in itertools.product(ADJECTIVES, NOUNS)]


def poster(film: str, *, large: bool) -> bytes:
    """A JPEG of a sun over ranges of hills; the same film always gets the same one."""
    rng = random.Random(film)
    width, height = size = (1600, 2400) if large else (600, 900)
    hue, drift = rng.random(), rng.choice((-0.16, 0.16))

    def colour(shift: float, lightness: float) -> tuple[int, int, int]:
        red, green, blue = colorsys.hls_to_rgb((hue + shift * drift) % 1, lightness, 0.6)
        return round(red * 255), round(green * 255), round(blue * 255)

    sky = ImageOps.colorize(Image.linear_gradient("L"), colour(0, 0.18), colour(1.4, 0.9), colour(1, 0.62))
    image = sky.resize(size)
    draw = ImageDraw.Draw(image)
    sun = rng.uniform(0.25, 0.75) * width, rng.uniform(0.22, 0.42) * height
    draw.circle(sun, rng.uniform(0.1, 0.26) * width, colour(1.6, 0.88))

    steps = rng.choice((6, 10, 120))  # few give peaks, many give dunes
    for layer in range(4):
        phase, waves = rng.uniform(0, math.tau), rng.uniform(4, 11)
        ridge = [
            (width * n / steps, height * (0.48 + layer * 0.08 + 0.04 * math.sin(phase + waves * n / steps)))
            for n in range(steps + 1)
        ]
        draw.polygon([*ridge, size, (0, height)], colour(0.7 - layer * 0.25, 0.42 - layer * 0.11))

    *opening, last = film.upper().split("-")
    for text, y, scale in ((" ".join(opening), 0.835, 0.075), (last, 0.915, 0.15)):
        font = ImageFont.load_default(width * scale)
        draw.text((width / 2, height * y), text, colour(1.6, 0.93), font, anchor="mm")

    grain = Image.frombytes("L", size, rng.randbytes(width * height)).convert("RGB")
    jpeg = io.BytesIO()
    Image.blend(image, grain, 0.092).save(jpeg, "JPEG", quality=90)
    return jpeg.getvalue()
