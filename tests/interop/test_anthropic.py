"""Messages, through the official SDK."""

from typing import Any, Literal

import anthropic
import pydantic
import pytest

QUESTION: list[Any] = [{"role": "user", "content": "What is the capital of France?"}]
ASKS: dict[str, Any] = {"model": "any", "max_tokens": 60}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]
    metric: bool


def test_a_stream_adds_up_to_the_whole_reply(claude: anthropic.Anthropic) -> None:
    whole = claude.messages.create(**ASKS, messages=QUESTION, stop_sequences=["."])
    assert "Paris" in whole.content[0].text
    assert (whole.stop_reason, whole.stop_sequence) == ("stop_sequence", ".")
    with claude.messages.stream(
        **ASKS, messages=QUESTION, stop_sequences=["."]
    ) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        usage = stream.get_final_message().usage
    assert usage.output_tokens == whole.usage.output_tokens
    assert usage.cache_read_input_tokens
    counted = claude.messages.count_tokens(model="any", messages=QUESTION)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_a_streamed_call_is_parsed_and_answered(claude: anthropic.Anthropic) -> None:
    asks = {
        **ASKS,
        "tools": [{"name": "weather", "input_schema": Weather.model_json_schema()}],
    }
    choice: Any = {"type": "tool", "name": "weather"}
    with claude.messages.stream(
        **asks, messages=QUESTION, tool_choice=choice
    ) as stream:
        first = stream.get_final_message()
    [call] = first.content
    assert first.stop_reason == "tool_use" and Weather.model_validate(call.input)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain"}
    turns = [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = claude.messages.create(
        **{**asks, "max_tokens": 4}, messages=QUESTION + turns
    )
    assert second.content
    assert second.usage.cache_read_input_tokens > second.usage.input_tokens


def test_a_schema_is_followed(claude: anthropic.Anthropic) -> None:
    reply = claude.messages.parse(**ASKS, messages=QUESTION, output_format=Weather)
    assert isinstance(reply.parsed_output, Weather)


def test_errors_have_their_classes(claude: anthropic.Anthropic) -> None:
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(**ASKS, messages=QUESTION)
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": ""},
    }
    for content, words in [
        ("word " * 2000, "prompt is too long: "),
        ([image], "images"),
    ]:
        turns: list[Any] = [{"role": "user", "content": content}]
        with pytest.raises(anthropic.BadRequestError, match=words) as refusal:
            claude.messages.create(**ASKS, messages=turns, stream=True)
        assert refusal.value.request_id
