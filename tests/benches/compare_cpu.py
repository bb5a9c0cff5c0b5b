#!/usr/bin/env python3
"""Times ninfer's cpu back end and llama-bench in turns, on the same GGUF files and threads.

Prints a Markdown table of each side's median rate over the rounds. llama-bench runs on the
instruction set that it was built for, so give --cpu-isa the matching one.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple


class Rates(NamedTuple):
    """Tokens per second."""

    prefill: float
    decode: float


def output_of(command: list[object]) -> Any:
    """Runs a program and parses the JSON that it prints."""
    try:
        done = subprocess.run(
            [str(part) for part in command], capture_output=True, check=True
        )
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{command[0]} failed:\n{error.stderr.decode(errors='replace')}")
    return json.loads(done.stdout)


def time_ninfer(model: Path, options: argparse.Namespace) -> Rates:
    command = [
        options.ninfer,
        "bench",
        model,
        "--backend",
        "cpu",
        "--json",
        "--repeat",
        1,
    ]
    command += ["--prefill", options.prefill, "--decode", options.decode]
    command += ["--depth", options.depth, "--threads", options.threads]
    if options.cpu_isa:
        command += ["--cpu-isa", options.cpu_isa]
    report = output_of(command)
    return Rates(report["prefill_tok_s"], report["decode_tok_s"])


def time_llama(model: Path, options: argparse.Namespace) -> Rates:
    command = [options.llama_bench, "-m", model, "-o", "json", "-r", 1, "-ngl", 0]
    command += ["-p", options.prefill, "-n", options.decode]
    command += ["-d", options.depth, "-t", options.threads]
    prefill, decode = sorted(output_of(command), key=lambda test: test["n_gen"])
    return Rates(prefill["avg_ts"], decode["avg_ts"])


def compare(model: Path, options: argparse.Namespace) -> list[str]:
    """One row of the table."""
    rounds = [
        (time_ninfer(model, options), time_llama(model, options))
        for _ in range(options.rounds)
    ]
    cells = [model.stem]
    for work in Rates._fields:
        ours, theirs = (
            statistics.median(getattr(rates, work) for rates in side)
            for side in zip(*rounds)
        )
        cells += [f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"]
    return cells


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", help="the path of llama-bench")
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--ninfer", default="target/release/ninfer")
    parser.add_argument("--cpu-isa", help="passed to ninfer")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--prefill", type=positive, default=512)
    parser.add_argument("--decode", type=positive, default=64)
    parser.add_argument("--depth", type=int, default=0)
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args()

    print("| Model | Prefill | llama.cpp | Ratio | Decode | llama.cpp | Ratio |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for model in options.models:
        print(f"| {' | '.join(compare(model, options))} |", flush=True)


if __name__ == "__main__":
    main()
