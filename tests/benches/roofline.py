#!/usr/bin/env python3
"""Runs the op benchmarks, and prints each beside its roofline, as one JSON object a line.

tests/benches/roofline.py --gb-s 3195 --tflop-s 718 -- \\
    cargo bench -p ninfer-tests --features ninfer/cuda --bench ops -- cuda/linear/q4
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def row(folder: Path, gb_s: float, tflop_s: float) -> dict[str, Any]:
    """Reads one benchmark's folder, as Criterion leaves it."""
    benchmark = json.loads((folder / "benchmark.json").read_bytes())
    estimates = json.loads((folder / "estimates.json").read_bytes())
    micros = estimates["median"]["point_estimate"] / 1e3
    work = benchmark["throughput"]["ElementsAndBytes"]
    floors = {
        "memory": work["bytes"] / gb_s / 1e3,
        "arithmetic": work["elements"] / tflop_s / 1e6,
    }
    bound = max(floors, key=floors.__getitem__)
    return {
        "op": benchmark["full_id"],
        "us": round(micros, 2),
        "gb_s": round(work["bytes"] / micros / 1e3, 1),
        "tflop_s": round(work["elements"] / micros / 1e6, 3),
        "bound": bound,
        "roofline_us": round(floors[bound], 2),
        "of_roofline": round(floors[bound] / micros, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gb-s", type=float, required=True, help="the memory ceiling")
    parser.add_argument(
        "--tflop-s", type=float, required=True, help="the arithmetic ceiling"
    )
    parser.add_argument("command", nargs="+", help="runs the `ops` benchmark")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        environment = {**os.environ, "CRITERION_HOME": home}
        run = subprocess.run(
            options.command, env=environment, stdout=sys.stderr, check=False
        )
        folders = sorted(Path(home).glob("*/*/new"))
        if run.returncode != 0 or not folders:
            raise SystemExit("error: the command timed no op, or failed")
        for folder in folders:
            print(json.dumps(row(folder, options.gb_s, options.tflop_s)))


if __name__ == "__main__":
    main()
