"""Generated pictures and clips of coloured boxes, each with the sentence that describes it."""

import random
from dataclasses import dataclass

import numpy as np

COLOURS = {
    "red": (220, 40, 30),
    "green": (40, 190, 60),
    "blue": (40, 70, 230),
    "white": (245, 245, 235),
}
CORNERS = ["top left", "top right", "bottom left", "bottom right"]
RATE = 4.0


@dataclass
class Scene:
    # Frames, rows, columns and channels. A picture has one frame.
    frames: np.ndarray
    sentence: str

    @property
    def kind(self) -> str:
        return "video" if len(self.frames) > 1 else "image"


def frame(
    rng: random.Random, size: tuple[int, int], colour: str, x: float, y: float
) -> np.ndarray:
    width, height = size
    noise = np.random.default_rng(rng.getrandbits(32))
    pixels = noise.integers(0, 90, (height, width, 3), dtype=np.uint8)
    left, top = int(x * width / 2), int(y * height / 2)
    pixels[top : top + height // 2, left : left + width // 2] = COLOURS[colour]
    return pixels


def picture(rng: random.Random, size: tuple[int, int]) -> Scene:
    colour, corner = rng.choice(list(COLOURS)), rng.randrange(4)
    pixels = frame(rng, size, colour, corner % 2, corner // 2)
    return Scene(pixels[None], f"The {colour} box is at the {CORNERS[corner]}.")


def clip(rng: random.Random, size: tuple[int, int], count: int) -> Scene:
    colour, way = rng.choice(list(COLOURS)), rng.choice(["left", "right"])
    places = np.linspace(0, 1, count)[:: 1 if way == "right" else -1]
    frames = [frame(rng, size, colour, x, 0.5) for x in places]
    return Scene(np.stack(frames), f"The {colour} box went to the {way}.")
