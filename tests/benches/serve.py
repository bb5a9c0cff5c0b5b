"""Times a running server: decode throughput over HTTP, and the first token of a cached turn.

ninfer-serve synthetic:qwen3.6-27b --quantize q4 --greedy --spec none &
python3 tests/benches/serve.py --port 8080
"""

import argparse
import http.client
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

WORDS = ["the", "of", "and", "to", "in", "is", "that", "it", "was", "for", "this"]


def text(letters: int) -> str:
    return " ".join(random.choices(WORDS, k=letters))[:letters]


def post(port: int, path: str, body: dict[str, Any]) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", path, json.dumps(body))
    response = connection.getresponse()
    if response.status != 200:
        raise SystemExit(response.read().decode())
    return response


def of_tokens(port: int, tokens: int) -> str:
    """A text of about this many tokens."""

    def count(content: str) -> int:
        body = {"messages": [{"role": "user", "content": content}]}
        return json.load(post(port, "/v1/messages/count_tokens", body))["input_tokens"]

    return text(tokens * 4000 // (count(text(4000)) - count("")))


def chat(port: int, messages: list[Any], tokens: int) -> tuple[float, float, Any]:
    """When the first and the last token arrived, and the server's timings."""
    body = {
        "messages": messages,
        "max_tokens": tokens,
        "enable_thinking": False,
        "ignore_eos": True,
        "stream": True,
    }
    lines = post(port, "/v1/chat/completions", body)
    events = [(time.perf_counter(), it) for it in lines if it.startswith(b"data: {")]
    # The first event only opens the turn.
    return events[1][0], events[-1][0], json.loads(events[-1][1][6:])["timings"]


def throughput(port: int, sequences: int, tokens: int) -> None:
    prompts = [[{"role": "user", "content": text(16)}] for _ in range(sequences)]
    # The short prompts are timed too, so the rate is a lower bound.
    sent = time.perf_counter()
    with ThreadPoolExecutor(sequences) as pool:
        runs = list(pool.map(lambda prompt: chat(port, prompt, tokens), prompts))
    seconds = max(run[1] for run in runs) - sent
    rate = sum(run[2]["predicted_n"] for run in runs) / seconds
    print(f"{sequences} sequences: {rate:.1f} tok/s", flush=True)


def cached_turns(port: int, depth: int) -> None:
    messages = [{"role": "user", "content": of_tokens(port, depth)}]
    chat(port, messages, 1)
    waits = []
    for _ in range(5):
        messages.append({"role": "assistant", "content": "Yes."})
        messages.append({"role": "user", "content": of_tokens(port, 75)})
        sent = time.perf_counter()
        first, _, timings = chat(port, messages, 1)
        waits.append(1000 * (first - sent))
    print(
        f"{timings['prompt_n']} tokens after {timings['cache_n']} cached: first token in"
        f" {statistics.median(waits):.0f} ms, of which the engine {timings['prompt_ms']:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--sequences", type=int, nargs="*", default=[1, 8, 32])
    parser.add_argument("--tokens", type=int, default=256, help="in each reply")
    parser.add_argument("--depth", type=int, default=32768, help="cached tokens")
    options = parser.parse_args()
    random.seed(0)
    chat(options.port, [{"role": "user", "content": "Warm up."}], 8)
    for sequences in options.sequences:
        throughput(options.port, sequences, options.tokens)
    cached_turns(options.port, options.depth)


if __name__ == "__main__":
    main()
