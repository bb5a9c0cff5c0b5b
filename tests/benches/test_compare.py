"""compare.py against stand-ins that print what the real programs do, less unused members.

python3 -m unittest discover -b -s tests/benches
"""

import io
import os
import tempfile
import unittest
from contextlib import redirect_stdout
from pathlib import Path
from subprocess import CompletedProcess
from unittest.mock import patch

import compare

NINFER = (
    '{"backend":"cuda (Card, sm_86)","placement":{"host":{"bytes":9,"embedding_bytes":9,'
    '"expert_bytes":0,"mlp_bytes":%d,"projection_bytes":0}},"batch":%d,"depth":0,'
    '"prefill_tok_s":6000.0,"decode_tok_s":%f}\n'
)
LLAMA_BENCH = (
    '{"build_commit": "abc123", "build_number": 7, "gpu_info": "%s", "backends": "CUDA", '
    '"avg_ts": %f, "samples_ns": [ 4283451, 8119785 ],"samples_ts": [ 466.9, 246.3 ]}\n'
)
BATCHED_BENCH = '{"n_kv_max": 1024, "pl": %d, "speed_pp": 966.125244, "speed_tg": %f}\n'
NO_MEMORY = (
    "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 4788.00 MiB on device 0: "
    "cudaMalloc failed: out of memory\nmain: error: failed to create the llama_context\n"
)


class Comparing(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.model = Path(folder.name, "a|b.gguf" if os.name == "posix" else "a.gguf")
        self.model.write_bytes(b"GGUF")
        self.saved = str(Path(folder.name, "saved.json"))
        self.card, self.peers_card = "Card, Inc.", "Card"
        # The most sequences that each engine has room for.
        self.our_room = self.their_room = 32
        self.ran: list[list[str]] = []
        self.clock = 0.0

    def pretend(self, command: list[str], **_: object) -> CompletedProcess[str]:
        def after(flag: str) -> list[int]:
            value = command[command.index(flag) + 1] if flag in command else "1"
            return [int(number) for number in value.split(",")]

        self.ran.append(command)
        self.clock += 1.5 if command[0] == "ninfer" else 4.5
        match command:
            case ["nvidia-smi", *_rest]:
                output = f"GPU-1, 580.1, 24576 MiB, {self.card}\n"
            case ["ninfer", "--version"]:
                output = "ninfer 0.1.0 (ninfer-sm86)\n"
            case ["ninfer", "bench", *_rest]:
                offloaded = max(after("--batch")) > self.our_room
                lines = (NINFER % (offloaded, n, 90 * n) for n in after("--batch"))
                output = "".join(lines)
            case ["llama-bench", *_rest]:
                rate = 2000 if after("-p") == [4096] else 45
                output = LLAMA_BENCH % (self.peers_card, rate)
            case ["llama-batched-bench", *_rest]:
                if max(after("-npl")) > self.their_room:
                    return CompletedProcess(command, 1, "", NO_MEMORY)
                # Its first run is slow.
                rates = [(n, 30 * n if at else 1) for at, n in enumerate(after("-npl"))]
                output = "".join(BATCHED_BENCH % pair for pair in rates) + "\n"
            case _:
                output = "Hi\n"
        return CompletedProcess(command, 0, output, "")

    def compare(self, *flags: str) -> tuple[list[str], str | None]:
        """The printed lines, and what went wrong."""
        self.ran.clear()
        with (
            patch("subprocess.run", self.pretend),
            patch("shutil.which", lambda name, path: name),
            patch("time.perf_counter", lambda: self.clock),
            patch.dict(os.environ),
            redirect_stdout(io.StringIO()) as printed,
        ):
            failure = compare.main([str(self.model), *flags])
        return printed.getvalue().splitlines(), failure

    def test_the_table_has_every_row_and_says_what_ran(self) -> None:
        lines, failure = self.compare()
        self.assertIsNone(failure)
        self.assertIn("Card, Inc., 24576 MiB, driver 580.1", lines[0])
        self.assertIn("ninfer 0.1.0 (ninfer-sm86); llama.cpp build 7 (abc123", lines[0])
        name = self.model.stem.replace("|", r"\|")
        expected = [
            f"| {name} | decode | 90.0 | 45.0 | 2.00 |",
            "|  | decode, 8 sequences | 720 | 240 | 3.00 |",
            "|  | decode, 32 sequences | 2,880 | 960 | 3.00 |",
            "|  | prefill 4,096 | 6,000 | 2,000 | 3.00 |",
            "|  | seconds to the first token | 1.50 | 4.50 | 3.00 |",
        ]
        self.assertEqual(lines[5:], expected)

    def test_only_the_rows_that_do_not_fit_are_skipped(self) -> None:
        self.our_room, self.their_room = 8, 4
        lines, failure = self.compare("--rows", "decode32,decode8,decode4")
        self.assertIsNone(failure)
        self.assertIn("32 sequences | does not fit |  |  |", lines[5])
        self.assertIn("8 sequences | 720 | does not fit |  |", lines[6])
        self.assertIn("4 sequences | 360 | 120 | 3.00 |", lines[7])

    def test_a_model_that_does_not_fit_is_never_given_to_the_peer(self) -> None:
        self.our_room = 0
        lines, _ = self.compare()
        self.assertEqual(sum("does not fit" in line for line in lines), 5)
        self.assertNotIn("llama-bench", [command[0] for command in self.ran])

    def test_a_peer_that_runs_on_the_processor_gives_no_ratio(self) -> None:
        self.peers_card = ""
        lines, failure = self.compare("--rows", "decode8")
        self.assertIn("| 720 | failed |  |", lines[5])
        self.assertIn("take a CUDA build", str(failure))

    def test_the_peers_figures_are_reused_for_the_same_card_work_and_file(self) -> None:
        whole = self.compare()
        self.compare("--only", "llama.cpp", "--json", self.saved)
        self.assertEqual(self.compare("--reuse", self.saved), whole)
        self.assertEqual({command[0] for command in self.ran}, {"nvidia-smi", "ninfer"})

        self.model.write_bytes(b"another GGUF")
        self.compare("--reuse", self.saved)
        self.assertIn("llama-bench", [command[0] for command in self.ran])
        _, failure = self.compare("--reuse", self.saved, "--decode", "5")
        self.assertIn("was measured with", str(failure))
        self.card = "Another"
        self.assertIn("this run has Another", str(self.compare("--reuse", self.saved)))
        _, failure = self.compare("--reuse", str(self.model))
        self.assertIn("is not a report", str(failure))
