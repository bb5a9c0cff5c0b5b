"""Both SDKs show a picture to a real vision model."""

import base64
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anthropic
import openai
import pytest
from conftest import serving

SIGN = Path(__file__).parent.parent / "data/pictures/sign.png"
PNG = base64.b64encode(SIGN.read_bytes()).decode()
URI = f"data:image/png;base64,{PNG}"
QUESTION = "What does the sign say?"


@pytest.fixture(scope="module")
def address(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    model = os.environ.get("NINFER_TEST_VISION_MODEL", "")
    if not model:
        pytest.skip("NINFER_TEST_VISION_MODEL does not name SmolVLM-256M-Instruct")
    yield from serving(model, tmp_path_factory.mktemp("server"))


def turns(image: dict[str, Any], text: str = "text") -> Any:
    return [{"role": "user", "content": [image, {"type": text, "text": QUESTION}]}]


def test_chat_completions(gpt: openai.OpenAI) -> None:
    messages = turns({"type": "image_url", "image_url": {"url": URI}})
    reply = gpt.chat.completions.create(model="smol", messages=messages)
    assert "GATE 42" in (reply.choices[0].message.content or "")


def test_responses(gpt: openai.OpenAI) -> None:
    items = turns({"type": "input_image", "image_url": URI}, "input_text")
    with gpt.responses.stream(model="smol", input=items) as stream:
        assert "GATE 42" in stream.get_final_response().output_text


def test_messages(claude: anthropic.Anthropic) -> None:
    source = {"type": "base64", "media_type": "image/png", "data": PNG}
    messages = turns({"type": "image", "source": source})
    with claude.messages.stream(
        model="smol", max_tokens=20, messages=messages
    ) as stream:
        assert "GATE 42" in stream.get_final_text()
        usage = stream.get_final_message().usage
    count = claude.messages.count_tokens(model="smol", messages=messages)
    assert count.input_tokens == usage.input_tokens + (
        usage.cache_read_input_tokens or 0
    )


def test_a_file_that_is_no_picture(gpt: openai.OpenAI) -> None:
    svg = "data:image/svg+xml;base64," + base64.b64encode(b"<svg/>").decode()
    messages = turns({"type": "image_url", "image_url": {"url": svg}})
    with pytest.raises(openai.BadRequestError, match="SVG") as refusal:
        gpt.chat.completions.create(model="smol", messages=messages)
    assert refusal.value.code == "invalid_media"
