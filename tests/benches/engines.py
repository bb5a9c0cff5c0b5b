"""How compare.py runs ninfer and llama.cpp, and reads what they print."""

import json
import os
import re
import shutil
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Each row's figure, or why it has none. A row is `prefill`, `start`, or `decode` with a
# number of sequences.
Figures = dict[str, float | str]
NO_ROOM = "does not fit"
# In either engine's words.
OUT_OF_MEMORY = re.compile(
    "not enough memory|out of memory|(could not|failed to|unable to) allocate"
)


class Failure(Exception):
    """A program gave no figure."""


class NoRoom(Failure):
    """The card cannot hold the work."""


@dataclass(frozen=True)
class Settings:
    """What both engines are asked to do."""

    backend: str
    prefill: int
    decode: int
    depth: int
    # Only on the processor.
    threads: int | None


def run(command: list[object]) -> str:
    """What a program prints on stdout."""
    name = Path(str(command[0])).name
    try:
        done = subprocess.run(
            [str(part) for part in command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise Failure(f"cannot run {name}: {error.strerror}") from error
    if done.returncode == 0:
        return done.stdout
    if OUT_OF_MEMORY.search(done.stderr):
        raise NoRoom
    last = " ".join(done.stderr.strip().splitlines()[-2:])
    raise Failure(f"{name} ended with status {done.returncode}: {last}")


def find(name: str, folder: Path | None) -> str:
    """A program in `folder`, or else on the PATH."""
    path = shutil.which(name, path=folder and os.fspath(folder))
    if path is None:
        raise Failure(f"there is no {name} in {folder or 'the PATH'}; see --help")
    return path


def json_lines(output: str) -> list[Any]:
    """The objects among lines that may also hold a log."""
    found = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    if not found:
        raise Failure(f"no figures were printed, only {output[-200:]!r}")
    return found


def sequences(row: str) -> int:
    """Of a row that decodes, and otherwise zero."""
    return int(row.removeprefix("decode") or 1) if row.startswith("decode") else 0


class Engine:
    name: str
    version: str

    def __init__(self, settings: Settings, repeat: int) -> None:
        self.settings = settings
        self.repeat = repeat

    def decode(self, model: Path, batches: list[int]) -> dict[int, float]:
        """Tokens per second, summed over each number of sequences."""
        raise NotImplementedError

    def prefill(self, model: Path) -> float:
        """Tokens per second."""
        raise NotImplementedError

    def one_token(self, model: Path) -> None:
        """Runs a command that loads the model, gives one token and ends."""
        raise NotImplementedError

    def start(self, model: Path) -> float:
        """The median seconds of that command."""
        seconds = []
        for _ in range(self.repeat):
            began = time.perf_counter()
            self.one_token(model)
            seconds.append(time.perf_counter() - began)
        return statistics.median(seconds)

    def measure(self, model: Path, rows: list[str]) -> Figures:
        figures = self.measure_decode(model, [row for row in rows if sequences(row)])
        # Last comes `start`, so that the others have brought the file into the cache.
        for row, measure in [("prefill", self.prefill), ("start", self.start)]:
            if row not in rows:
                continue
            try:
                if figures.get("decode") == NO_ROOM:
                    raise NoRoom
                if rows == ["start"]:
                    self.one_token(model)
                figures[row] = measure(model)
            except Failure as failure:
                figures[row] = self.reason(failure)
        return figures

    def measure_decode(self, model: Path, rows: list[str]) -> Figures:
        """All in one load if it can be had, and else without the largest."""
        rows = sorted(rows, key=sequences)
        figures: Figures = {}
        while rows:
            try:
                rates = self.decode(model, [sequences(row) for row in rows])
                return figures | {row: rates[sequences(row)] for row in rows}
            except Failure as failure:
                figures[rows.pop()] = self.reason(failure)
        return figures

    def reason(self, failure: Failure) -> str:
        return NO_ROOM if isinstance(failure, NoRoom) else f"{self.name}: {failure}"


class Ninfer(Engine):
    name = "ninfer"

    def __init__(
        self, settings: Settings, repeat: int, program: str, isa: str | None
    ) -> None:
        super().__init__(settings, repeat)
        self.program = program
        self.device: list[object] = ["--backend", settings.backend]
        if settings.threads:
            self.device += ["--threads", settings.threads]
        if isa:
            self.device += ["--cpu-isa", isa]
        self.version = run([program, "--version"]).removeprefix("ninfer").strip()

    def bench(self, model: Path, *work: object) -> list[Any]:
        command: list[object] = [self.program, "bench", model, "--json", *self.device]
        command += ["--depth", self.settings.depth, "--repeat", self.repeat, *work]
        reports = json_lines(run(command))
        # Where llama.cpp would fail, ninfer keeps layers in host memory. That is other
        # work. Both may keep the embeddings there.
        host = reports[0]["placement"]["host"]
        if host["expert_bytes"] + host["mlp_bytes"] + host["projection_bytes"] > 0:
            raise NoRoom
        return reports

    def decode(self, model: Path, batches: list[int]) -> dict[int, float]:
        work = ["--prefill", 0, "--decode", self.settings.decode]
        reports = self.bench(model, *work, "--batch", ",".join(map(str, batches)))
        return {report["batch"]: report["decode_tok_s"] for report in reports}

    def prefill(self, model: Path) -> float:
        [report] = self.bench(model, "--prefill", self.settings.prefill, "--decode", 0)
        return report["prefill_tok_s"]

    def one_token(self, model: Path) -> None:
        run([self.program, model, "--prompt", "Hello", "--max-new", 1, *self.device])


class LlamaCpp(Engine):
    name = "llama.cpp"
    version = "unknown"

    def __init__(self, settings: Settings, repeat: int, folder: Path | None) -> None:
        super().__init__(settings, repeat)
        self.folder = folder
        self.program = find("llama-bench", folder)
        self.is_on_card = settings.backend == "cuda"
        self.device: list[object] = ["-ngl", 999 if self.is_on_card else 0]
        if settings.threads:
            self.device += ["-t", settings.threads]

    def bench(self, model: Path, *work: object) -> float:
        command: list[object] = [self.program, "-m", model, "-o", "jsonl", *self.device]
        if self.is_on_card:
            command += ["-fa", 1]
        [test] = json_lines(run([*command, *work]))
        if self.is_on_card and not test["gpu_info"]:
            raise Failure("this llama-bench uses no card; take a CUDA build")
        self.version = "build {build_number} ({build_commit}, {backends})".format(
            **test
        )
        return test["avg_ts"]

    def rate(self, model: Path, *work: object) -> float:
        return self.bench(model, "-d", self.settings.depth, "-r", self.repeat, *work)

    def batched(self, model: Path, batches: list[int]) -> dict[int, float]:
        prompt, decode = max(self.settings.depth, 16), self.settings.decode
        context = max(batches) * max(prompt + decode, 512)
        command: list[object] = [find("llama-batched-bench", self.folder), "-m", model]
        command += ["--output-format", "jsonl", "-c", context, *self.device]
        if self.is_on_card:
            command += ["-fa", "on"]
        # It has no flag for repeats.
        counts = ",".join(map(str, batches * self.repeat))
        command += ["-npp", prompt, "-ntg", decode, "-npl", counts]
        tests = json_lines(run(command))
        return {
            batch: statistics.median(t["speed_tg"] for t in tests if t["pl"] == batch)
            for batch in batches
        }

    def measure(self, model: Path, rows: list[str]) -> Figures:
        if self.version == "unknown":
            # This also finds a build for the processor at once, where a run takes hours.
            try:
                self.one_token(model)
            except Failure as failure:
                return dict.fromkeys(rows, self.reason(failure))
        return super().measure(model, rows)

    def decode(self, model: Path, batches: list[int]) -> dict[int, float]:
        several = [batch for batch in batches if batch > 1]
        rates = self.batched(model, several) if several else {}
        if 1 in batches:
            rates[1] = self.rate(model, "-p", 0, "-n", self.settings.decode)
        return rates

    def prefill(self, model: Path) -> float:
        # On a card, the default of 512 tokens a step is slower.
        step = ["-ub", 2048] if self.is_on_card else []
        return self.rate(model, "-p", self.settings.prefill, "-n", 0, *step)

    def one_token(self, model: Path) -> None:
        self.bench(model, "-p", 0, "-n", 1, "-r", 1, "--no-warmup")
