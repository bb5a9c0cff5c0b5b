"""Every member that the SDKs' types declare as required is sent."""

from typing import Any

import anthropic
import openai
import pydantic
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent

QUESTION: list[Any] = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def validate(kind: Any, *replies: Any) -> None:
    """The SDKs build their objects unchecked, so what was sent is checked again."""
    assert replies
    adapter = pydantic.TypeAdapter(kind)
    for reply in replies:
        adapter.validate_python(reply.to_dict(mode="json", warnings=False))


def test_models(gpt: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    validate(Model, *gpt.models.list())
    validate(ModelInfo, *claude.models.list(), claude.models.retrieve("smol"))


def test_chat_and_completions(gpt: openai.OpenAI) -> None:
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    for more in ({"logprobs": True}, {"tools": [tool], "tool_choice": tool}):
        asks: Any = {"model": "smol", "messages": QUESTION, "max_tokens": 60, **more}
        validate(ChatCompletion, gpt.chat.completions.create(**asks))
        validate(ChatCompletionChunk, *gpt.chat.completions.create(**asks, stream=True))
    reply = gpt.completions.create(model="smol", prompt="a", max_tokens=2, logprobs=1)
    validate(Completion, reply)


def test_responses(gpt: openai.OpenAI) -> None:
    history = [
        *QUESTION,
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"role": "assistant", "content": "One moment."},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Paris"},
    ]
    function = {"type": "function", "name": "f", "parameters": SCHEMA, "strict": True}
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    for more in (
        {"top_logprobs": 2},
        {"tools": [function], "tool_choice": {"type": "function", "name": "f"}},
        {"tools": [search], "tool_choice": "required", "parallel_tool_calls": False},
    ):
        asks: Any = {"model": "smol", "input": history, "max_output_tokens": 60, **more}
        reply = gpt.responses.create(**asks)
        validate(Response, reply, gpt.responses.retrieve(reply.id))
        validate(ResponseStreamEvent, *gpt.responses.create(**asks, stream=True))
    validate(ResponseItemList, gpt.responses.input_items.list(reply.id))


def test_messages(claude: anthropic.Anthropic) -> None:
    tool = {"name": "f", "input_schema": SCHEMA}
    for more in ({}, {"tools": [tool], "tool_choice": {"type": "tool", "name": "f"}}):
        asks: Any = {"model": "smol", "messages": QUESTION, "max_tokens": 60, **more}
        validate(Message, claude.messages.create(**asks))
        validate(RawMessageStreamEvent, *claude.messages.create(**asks, stream=True))
