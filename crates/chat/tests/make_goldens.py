"""Writes the small tokenizers in data/, and what transformers makes of data/cases.json.

Needs transformers, and HuggingFaceTB/SmolLM2-135M-Instruct from the hub or its cache.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer

DATA = Path(__file__).parent / "data"
CASES = json.loads((DATA / "cases.json").read_text())
CORPUS = [
    (DATA / "reasoning.jinja").read_text().replace("<", " ").replace("|", " "),
    *CASES["texts"][:2],
]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES: list[dict[str, Any]] = [
    {},
    {"enable_thinking": False},
    {"reasoning_effort": "low"},
]


def save(name: str, tokenizer: dict[str, Any], config: dict[str, Any]) -> Path:
    folder = DATA / name
    folder.mkdir(exist_ok=True)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    for file, content in [
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", config),
    ]:
        (folder / file).write_text(json.dumps(content, ensure_ascii=False) + "\n")
    return folder


def byte_level() -> Path:
    """Like Qwen's: NFC, tags that are not special, and a token that only the config defines."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet)
    )
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tags = ["think", "tool_call", "tool_response"]
    tokenizer.add_tokens(
        [
            AddedToken(f"<{end}{tag}>", normalized=tag == "think")
            for tag in tags
            for end in ["", "/"]
        ]
    )
    tokenizer.add_tokens(["  "])
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=64, pad_token="<|endoftext|>")
    saved = json.loads(tokenizer.to_str())
    added = {
        str(token["id"]): {k: v for k, v in token.items() if k != "id"}
        for token in saved["added_tokens"]
    }
    added[str(tokenizer.get_vocab_size())] = {
        "content": "<late>",
        "special": True,
        "normalized": False,
    }
    return save(
        "byte-level", saved, {"added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    )


def sentence_piece() -> Path:
    """Like Llama 2's: byte fallback, a start token, and merges that can reach a control token."""
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁</>abcdefghijklmnopqrstuvwxyz",
    ]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("<", "s"), ("<s", ">")]
    vocabulary = {
        piece: id
        for id, piece in enumerate(dict.fromkeys(pieces + [a + b for a, b in merges]))
    }
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme="first", split=False
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    turns = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    templates = [
        {"name": "tool_use", "template": "{{ bos_token }}{{ tools | tojson }}" + turns},
        {"name": "default", "template": "{{ bos_token }}" + turns},
    ]
    config = {
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "chat_template": templates,
    }
    return save("sentence-piece", json.loads(tokenizer.to_str()), config)


def render(tokenizer: Any, conversation: Any, **options: Any) -> str:
    if isinstance(conversation, list):
        conversation = {"messages": conversation}
    messages, tools = conversation["messages"], conversation.get("tools")
    return str(
        tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, tokenize=False, **options
        )
    )


def goldens(model: Path | str, template: str | None = None) -> dict[str, Any]:
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    prompts = []
    for name, conversation in CASES["conversations"].items():
        for options in MODES if template else MODES[:1]:
            text = render(tokenizer, conversation, chat_template=template, **options)
            tokens = tokenizer(text, add_special_tokens=False).input_ids
            prompts.append(
                {"conversation": name, **options, "text": text, "tokens": tokens}
            )
    tools = CASES["conversations"]["tools"]
    return {
        "count": len(tokenizer),
        "texts": [tokenizer(text).input_ids for text in CASES["texts"]],
        "prompts": prompts,
        "snippets": [
            render(tokenizer, tools, chat_template=s) for s in CASES["snippets"]
        ]
        if template
        else [],
    }


def main() -> None:
    results = {
        "byte-level": goldens(byte_level(), (DATA / "reasoning.jinja").read_text()),
        "sentence-piece": goldens(sentence_piece()),
        "smollm2": goldens(SMOLLM2),
    }
    for name, result in results.items():
        (DATA / f"{name}.golden.json").write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
