"""What the server refuses to start with."""

import os
import subprocess
from pathlib import Path

import pytest


def refusal(*flags: str) -> str:
    command = [os.environ["NINFER_PROGRAM"], "serve", "synthetic:tiny", *flags]
    done = subprocess.run(
        command, check=False, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1
    return done.stderr


@pytest.mark.parametrize("flags", ["--spec mtp", "--vision", "--host-kv-mib 8192"])
def test_a_missing_feature_is_named(flags: str) -> None:
    assert f"error: {flags.split()[0]}" in refusal(*flags.split())


def test_a_port_in_use_is_named(address: str) -> None:
    port = address.rsplit(":", 1)[1]
    assert f"port {port}" in refusal("--port", port)


def test_an_empty_key_does_not_open_the_server(tmp_path: Path) -> None:
    (tmp_path / "key").write_text("\n")
    assert "API key" in refusal("--api-key-file", str(tmp_path / "key"))
