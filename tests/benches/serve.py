"""Times a running server: decode throughput over HTTP, and the first token of a cached turn.

ninfer-serve synthetic:qwen3.6-27b --quantize q4 --greedy --spec none &
python3 tests/benches/serve.py --port 8080

With --features, it times requests that use a schema, log-probabilities or an open top-k, each as a
share of plain ones:

ninfer-serve MODEL --max-concurrency 16 --spec none &
python3 tests/benches/serve.py --port 8080 --features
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

# What every request of --features has. Qwen's own settings keep 20 tokens.
PLAIN: dict[str, Any] = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
STORY = {
    "type": "object",
    "properties": {"story": {"type": "string"}},
    "required": ["story"],
}
FEATURES: dict[str, dict[str, Any]] = {
    "plain": {},
    # Only the grammar says when such a reply may end.
    "schema": {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "a", "schema": STORY},
        },
        "ignore_eos": False,
    },
    "logprobs": {"logprobs": True, "top_logprobs": 5},
    "open top-k": {"top_k": -1},
    "penalties": {"repetition_penalty": 1.05, "presence_penalty": 1.5},
}
ROUNDS = 3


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


def chat(
    port: int, messages: list[Any], tokens: int, **more: Any
) -> tuple[float, float, Any]:
    """When the first and the last token arrived, and the server's timings."""
    body = {
        "messages": messages,
        "max_tokens": tokens,
        "enable_thinking": False,
        "ignore_eos": True,
        "stream": True,
        **more,
    }
    lines = post(port, "/v1/chat/completions", body)
    events = [(time.perf_counter(), it) for it in lines if it.startswith(b"data: {")]
    # The first event only opens the turn.
    return events[1][0], events[-1][0], json.loads(events[-1][1][6:])["timings"]


def throughput(port: int, sequences: int, tokens: int, **more: Any) -> float:
    """Tokens a second, of all the streams together."""
    prompts = [[{"role": "user", "content": text(16)}] for _ in range(sequences)]
    # The short prompts are timed too, so the rate is a lower bound.
    sent = time.perf_counter()
    with ThreadPoolExecutor(sequences) as pool:
        runs = list(
            pool.map(lambda prompt: chat(port, prompt, tokens, **more), prompts)
        )
    seconds = max(run[1] for run in runs) - sent
    generated: int = sum(run[2]["predicted_n"] for run in runs)
    if generated < sequences * tokens:
        print(
            f"only {generated} of {sequences * tokens} tokens came, which lowers a rate below"
        )
    return generated / seconds


def features(port: int, sequences: int, tokens: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in FEATURES}
    # The kinds take turns, so that a drifting clock speed bears on all alike.
    for _ in range(1 + ROUNDS):
        for name, members in FEATURES.items():
            rates[name].append(throughput(port, sequences, tokens, **(PLAIN | members)))
    # The first round is a warm-up: the first schema has the server index its vocabulary.
    medians = {name: statistics.median(timed[1:]) for name, timed in rates.items()}
    for name, rate in medians.items():
        share = rate / medians["plain"]
        print(
            f"{sequences} sequences, {name}: {rate:.1f} tok/s, {share:.1%} of plain",
            flush=True,
        )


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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument(
        "--sequences", type=int, nargs="*", help="1 8 32, or 1 16 for features"
    )
    parser.add_argument(
        "--features", action="store_true", help="compare kinds of request"
    )
    parser.add_argument("--tokens", type=int, default=256, help="in each reply")
    parser.add_argument("--depth", type=int, default=32768, help="cached tokens")
    options = parser.parse_args()
    random.seed(0)
    chat(options.port, [{"role": "user", "content": "Warm up."}], 8)
    if options.features:
        for sequences in options.sequences or [1, 16]:
            features(options.port, sequences, options.tokens)
        return
    for sequences in [1, 8, 32] if options.sequences is None else options.sequences:
        rate = throughput(options.port, sequences, options.tokens)
        print(f"{sequences} sequences: {rate:.1f} tok/s", flush=True)
    cached_turns(options.port, options.depth)


if __name__ == "__main__":
    main()
