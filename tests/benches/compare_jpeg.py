"""Times a 12-megapixel JPEG from bytes to patches, in ninfer and in Pillow with transformers."""

import argparse
import io
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from transformers import Qwen2VLImageProcessor

ORIENTATION = 274


def photograph(orientation: int) -> bytes:
    """Detail at several scales, so that the file is as large as a phone's."""
    rng = np.random.default_rng(0)
    levels = np.zeros((3024, 4032, 3), np.float32)
    for shrink, share in (256, 0.7), (16, 0.2), (2, 0.1):
        noise = rng.integers(
            256, size=(3024 // shrink, 4032 // shrink, 3), dtype=np.uint8
        )
        levels += share * np.asarray(Image.fromarray(noise).resize((4032, 3024)))
    file = io.BytesIO()
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    Image.fromarray(levels.astype(np.uint8)).save(file, "JPEG", quality=92, exif=exif)
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the built example `prepare` of ninfer-media")
    parser.add_argument("--repeat", type=int, default=7)
    arguments = parser.parse_args()
    # Qwen3.5's published settings.
    processor = Qwen2VLImageProcessor(
        size={"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
        patch_size=16,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    for orientation in 1, 6:
        file = photograph(orientation)
        ours, theirs = [], []
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "photograph.jpg"
            path.write_bytes(file)
            for _ in range(arguments.repeat):
                seconds, patches = subprocess.check_output(
                    [arguments.program, path]
                ).split()
                ours.append(float(seconds))
                started = time.perf_counter()
                image = Image.open(io.BytesIO(file))
                ImageOps.exif_transpose(image, in_place=True)
                values = processor(images=image, return_tensors="pt")["pixel_values"]
                theirs.append(time.perf_counter() - started)
                assert len(values) == int(patches)
        ninfer_ms, pillow_ms = (
            round(1e3 * statistics.median(it)) for it in (ours, theirs)
        )
        row = {"orientation": orientation, "bytes": len(file), "patches": int(patches)}
        print(json.dumps({**row, "ninfer_ms": ninfer_ms, "pillow_ms": pillow_ms}))


if __name__ == "__main__":
    main()
