#!/usr/bin/env python3
"""Times ninfer and llama.cpp on the same GGUF files and device, and prints a Markdown table.

It needs Python 3.10, and llama.cpp's llama-bench and llama-batched-bench built for this
machine. synthetic_gguf.py writes the files of the published table.
"""

import argparse
import json
import os
import platform
import re
import statistics
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from engines import (
    NO_ROOM,
    Engine,
    Failure,
    Figures,
    LlamaCpp,
    Ninfer,
    Settings,
    find,
    run,
    sequences,
)

OURS, THEIRS = Ninfer.name, LlamaCpp.name
# What --json writes: the device, the settings, the engines' versions, and for each model
# its file, its bytes and each engine's figures.
Report = dict[str, Any]


def take_card(number: str) -> dict[str, str]:
    """Describes one card, and hides the others from both engines."""
    query = "--query-gpu=uuid,driver_version,memory.total,name"
    try:
        found = run(["nvidia-smi", "-i", number, query, "--format=csv,noheader"])
    except Failure as failure:
        raise Failure(f"no card {number} ({failure}); try --backend cpu") from failure
    uuid, driver, memory, name = found.strip().split(", ", 3)
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    return {"name": name, "memory": memory, "driver": driver}


def processor() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    named = re.search("model name.*: (.*)", info.read_text() if info.exists() else "")
    return {"name": named[1] if named else platform.processor() or platform.machine()}


def read_saved(path: Path, report: Report) -> Report:
    """An earlier report, if it is of the same work on the same kind of device."""
    try:
        saved = json.loads(path.read_bytes())
        pairs = [
            (saved["device"]["name"], report["device"]["name"]),
            (saved["settings"], report["settings"]),
        ]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Failure(f"{path} is not a report from --json: {error}") from error
    for then, now in pairs:
        if then != now:
            raise Failure(f"{path} was measured with {then}, and this run has {now}")
    return saved


def saved_figures(saved: Report, entry: Report, rows: list[str]) -> Figures:
    """Those that llama.cpp gave for these rows of this file."""
    for model in saved.get("models", []):
        if (model["file"], model["bytes"]) == (entry["file"], entry["bytes"]):
            figures = model[THEIRS].items()
            return {r: f for r, f in figures if r in rows and not isinstance(f, str)}
    return {}


def median(rounds: list[Figures]) -> Figures:
    """A row that failed in any round keeps that reason."""
    figures: Figures = {}
    for row in {row: None for one in rounds for row in one}:
        found = [one[row] for one in rounds if row in one]
        reasons = [figure for figure in found if isinstance(figure, str)]
        figures[row] = reasons[0] if reasons else statistics.median(map(float, found))
    return figures


def compare(
    model: Path,
    rows: list[str],
    engines: list[Engine],
    rounds: int,
    known: dict[str, Figures],
) -> dict[str, Figures]:
    """Runs the engines in turns on the rows that are not `known` for them."""
    results = {name: [figures] for name, figures in known.items()}
    for _ in range(rounds):
        # Windows would let llama.cpp run these from system memory, which is no fair figure.
        too_large: set[str] = set()
        for engine in engines:
            left = [r for r in rows if r not in too_large | known[engine.name].keys()]
            if left:
                print(f"{model.name}: {engine.name}", file=sys.stderr, flush=True)
                figures = engine.measure(model, left)
                too_large |= {row for row in figures if figures[row] == NO_ROOM}
                results[engine.name].append(figures)
    return {name: median(figures) for name, figures in results.items()}


def title(row: str, settings: dict[str, Any]) -> str:
    if row == "start":
        return "seconds to the first token"
    work = f"prefill {settings['prefill']:,}" if row == "prefill" else "decode"
    if sequences(row) > 1:
        work += f", {sequences(row)} sequences"
    return work + (f" at depth {settings['depth']:,}" if settings["depth"] else "")


def cell(row: str, figure: float | str | None) -> str:
    if figure is None or figure == NO_ROOM:
        return figure or ""
    if isinstance(figure, str):
        return "failed"
    return f"{figure:,.{2 if row == 'start' else 1 if figure < 100 else 0}f}"


def markdown(report: Report, rows: list[str]) -> str:
    device, settings = report["device"], report["settings"]
    if settings["backend"] == "cuda":
        machine = "{name}, {memory}, driver {driver}".format(**device)
    else:
        machine = f"{device['name']}, {settings['threads']} threads"
    versions = "; ".join(" ".join(pair) for pair in report["versions"].items())
    lines = [
        f"{machine}, {report['system']}. {versions}.",
        "Rates are tokens per second. A ratio above 1 means that ninfer is faster.",
        "",
        f"| Model | Work | {OURS} | {THEIRS} | Ratio |",
        "|---|---|---:|---:|---:|",
    ]
    for model in report["models"]:
        name = model["file"].removesuffix(".gguf").replace("|", r"\|")
        for row in rows:
            ours, theirs = model[OURS].get(row), model[THEIRS].get(row)
            ratio = ""
            if isinstance(ours, int | float) and isinstance(theirs, int | float):
                ratio = f"{theirs / ours if row == 'start' else ours / theirs:.2f}"
            cells = [name, title(row, settings), cell(row, ours), cell(row, theirs)]
            lines.append(f"| {' | '.join(cells)} | {ratio} |")
            name = ""
    return "\n".join(lines)


def failures(report: Report) -> list[str]:
    found = (
        f"{model['file']}: {figure}"
        for model in report["models"]
        for figure in [*model[OURS].values(), *model[THEIRS].values()]
        if isinstance(figure, str) and figure != NO_ROOM
    )
    return list(dict.fromkeys(found))


def natural(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError("must not be negative")
    return int(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def row_names(text: str) -> list[str]:
    rows = ["decode" if row == "decode1" else row for row in text.split(",")]
    for row in rows:
        if not re.fullmatch("prefill|start|decode([1-9][0-9]*)?", row):
            raise argparse.ArgumentTypeError(f"{row!r} is no row")
    return list(dict.fromkeys(rows))


def file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text).absolute()


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=file, metavar="GGUF")
    add("--ninfer", metavar="PROGRAM", help="default: from the PATH")
    add("--llama", type=Path, metavar="FOLDER", help="its programs; default: the PATH")
    add("--backend", choices=["cuda", "cpu"], default="cuda")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
    add("--device", default=visible or "0", help="the card's number in nvidia-smi")
    add("--threads", type=positive, help="on cpu; default: half of the system's")
    add("--cpu-isa", help="ninfer's; give the one that llama.cpp was built for")
    add(
        "--rows",
        type=row_names,
        default="decode,decode8,decode32,prefill,start",
        help="decodeN has N sequences; default: %(default)s",
    )
    add("--prefill", type=positive, help="tokens; default: 4096, or 512 on cpu")
    add("--decode", type=positive, help="tokens; default: 128, or 64 on cpu")
    add("--depth", type=natural, default=0, help="tokens before either")
    add("--repeat", type=positive, default=3, help="timed runs of a row in each round")
    add("--rounds", type=positive, default=1, help="turns that each engine takes")
    add("--only", choices=[OURS, THEIRS], help="run one engine")
    add("--json", type=Path, metavar="FILE", help="also save the figures")
    add("--reuse", type=file, metavar="FILE", help="take llama.cpp's from such a file")
    return parser.parse_args(arguments)


def measure(options: argparse.Namespace) -> Report:
    is_on_card = options.backend == "cuda"
    threads = options.threads or max((os.cpu_count() or 1) // 2, 1)
    settings = Settings(
        backend=options.backend,
        prefill=options.prefill or (4096 if is_on_card else 512),
        decode=options.decode or (128 if is_on_card else 64),
        depth=options.depth,
        threads=None if is_on_card else threads,
    )
    report: Report = {
        "device": take_card(options.device) if is_on_card else processor(),
        "system": platform.system(),
        "settings": asdict(settings),
        "versions": {},
        "models": [{"file": m.name, "bytes": m.stat().st_size} for m in options.models],
    }
    saved = read_saved(options.reuse, report) if options.reuse else {}
    reused = [saved_figures(saved, entry, options.rows) for entry in report["models"]]

    engines: list[Engine] = []
    if options.only != THEIRS:
        program = options.ninfer or find("ninfer", None)
        engines.append(Ninfer(settings, options.repeat, program, options.cpu_isa))
    if options.only != OURS and any(len(f) < len(options.rows) for f in reused):
        engines.append(LlamaCpp(settings, options.repeat, options.llama))
    for model, entry, theirs in zip(options.models, report["models"], reused):
        known = {OURS: {}, THEIRS: theirs}
        entry |= compare(model, options.rows, engines, options.rounds, known)

    versions = report["versions"] = {engine.name: engine.version for engine in engines}
    if any(reused):
        then = saved["versions"][THEIRS]
        now = versions.get(THEIRS, then)
        versions[THEIRS] = then if now in (then, "unknown") else f"{then} and {now}"
    return report


def main(arguments: list[str]) -> str | None:
    """Returns what went wrong."""
    options = parse(arguments)
    try:
        report = measure(options)
    except Failure as failure:
        return str(failure)
    print(markdown(report, options.rows), flush=True)
    if options.json:
        try:
            options.json.write_text(json.dumps(report, indent=2) + "\n")
        except OSError as error:
            return f"cannot write {options.json}: {error.strerror}"
    return "\n".join(failures(report)) or None


if __name__ == "__main__":
    # Windows gives a redirected stdout a code page, which a file's name may not fit.
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    sys.exit(main(sys.argv[1:]))
