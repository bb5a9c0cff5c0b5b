"""What the server refuses to start with."""

import os
import subprocess
from pathlib import Path


def refusal(*flags: str) -> str:
    command = [os.environ["NINFER_PROGRAM"], "serve", "synthetic:tiny", *flags]
    done = subprocess.run(
        command, check=False, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1
    return done.stderr


def test_a_missing_feature_is_named() -> None:
    assert "error: --spec" in refusal("--spec", "dflash")


def test_a_port_in_use_is_named(address: str) -> None:
    port = address.rsplit(":", 1)[1]
    assert f"port {port}" in refusal("--port", port)


def test_an_empty_key_does_not_open_the_server(tmp_path: Path) -> None:
    (tmp_path / "key").write_text("\n")
    assert "API key" in refusal("--api-key-file", str(tmp_path / "key"))
