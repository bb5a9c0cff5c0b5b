#!/usr/bin/env python3
"""Writes a GGUF with the shapes of a Qwen3.6 model and random weights, for compare.py.

It needs `pip install gguf`. The same arguments give the same file. q4_k_m is near the mix
that most people download: Q4_K, with Q6_K for the head and, in half of the layers, for the
value and down projections.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type


class Shape(NamedTuple):
    hidden: int
    layers: int
    feed_forward: int
    heads: int
    kv_heads: int
    # Of a delta net.
    value_heads: int
    experts: int
    vocab: int


SHAPES = {
    "27b": Shape(5120, 64, 17408, 24, 4, 48, 0, 248320),
    "35b": Shape(2048, 40, 512, 16, 2, 32, 256, 248320),
    "4b": Shape(2560, 32, 9216, 16, 4, 32, 0, 248320),
    "tiny": Shape(256, 4, 512, 4, 2, 16, 0, 1024),
    "tiny-moe": Shape(256, 4, 256, 4, 2, 16, 16, 1024),
}
# The usual type, and that of the sensitive matrices.
MIXES = {"q4_0": (Type.Q4_0, Type.Q4_0), "q4_k_m": (Type.Q4_K, Type.Q6_K)}
# Where a block's FP16 scales lie, and their sizes for weights of about unit variance.
SCALES = {
    Type.Q4_0: {0: 0.2},
    Type.Q4_K: {0: 0.0035, 2: 0.02625},
    Type.Q6_K: {208: 0.0007},
}


class ModelWriter:
    def __init__(self, shape: Shape, mix: str, path: Path) -> None:
        self.shape = shape
        self.usual, self.wide = MIXES[mix]
        self.architecture = "qwen35moe" if shape.experts else "qwen35"
        self.file = gguf.GGUFWriter(path, self.architecture)
        self.rng = np.random.default_rng(0)
        # Like matrices share their blocks, so that memory holds only a layer or two.
        self.blocks: dict[tuple[tuple[int, ...], Type, float], np.ndarray] = {}

    def random_blocks(
        self, shape: tuple[int, ...], kind: Type, gain: float
    ) -> np.ndarray:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        count = math.prod(shape) // weights
        codes = np.frombuffer(self.rng.bytes(count * size), np.uint8)
        blocks = codes.reshape(count, size).copy()
        signs = 1 if kind == Type.Q4_K else self.rng.choice([-1, 1], count)
        for offset, scale in SCALES[kind].items():
            scales = np.ones(count) * signs * scale * gain / math.sqrt(shape[-1])
            halves = scales.astype(np.float16).view(np.uint8)
            blocks[:, offset : offset + 2] = halves.reshape(count, 2)
        return blocks.reshape(*shape[:-1], -1)

    def packed(
        self, name: str, *shape: int, wide: bool = False, gain: float = 1
    ) -> None:
        kind = self.wide if wide else self.usual
        key = shape, kind, gain
        if key not in self.blocks:
            self.blocks[key] = self.random_blocks(*key)
        self.file.add_tensor(f"{name}.weight", self.blocks[key], raw_dtype=kind)

    def dense(self, name: str, *shape: int) -> None:
        values = self.rng.standard_normal(shape) / math.sqrt(shape[-1])
        self.file.add_tensor(f"{name}.weight", values.astype(np.float32))

    def filled(self, name: str, value: float, width: int) -> None:
        self.file.add_tensor(name, np.full(width, value, np.float32))

    def add_settings(self) -> None:
        shape, prefix = self.shape, self.architecture
        settings = {
            "context_length": 262144,
            "embedding_length": shape.hidden,
            "block_count": shape.layers,
            "vocab_size": shape.vocab,
            "feed_forward_length": shape.feed_forward,
            "attention.head_count": shape.heads,
            "attention.head_count_kv": shape.kv_heads,
            "attention.key_length": 256,
            "attention.value_length": 256,
            "rope.dimension_count": 64,
            "ssm.conv_kernel": 4,
            "ssm.inner_size": shape.value_heads * 128,
            "ssm.state_size": 128,
            "ssm.time_step_rank": shape.value_heads,
            "ssm.group_count": 16,
            "full_attention_interval": 4,
        }
        if shape.experts:
            settings |= {
                "expert_count": shape.experts,
                "expert_used_count": 8,
                "expert_feed_forward_length": shape.feed_forward,
                "expert_shared_feed_forward_length": shape.feed_forward,
            }
        for key, number in settings.items():
            self.file.add_uint32(f"{prefix}.{key}", number)
        self.file.add_float32(f"{prefix}.attention.layer_norm_rms_epsilon", 1e-6)
        self.file.add_float32(f"{prefix}.rope.freq_base", 1e7)
        self.file.add_array(f"{prefix}.rope.dimension_sections", [11, 11, 10, 0])

    def add_tokenizer(self) -> None:
        """One that reads bytes, with as many tokens as the real one."""
        vocab = self.shape.vocab
        others = [*range(33), *range(127, 161), 173]
        letters = [chr(256 + others.index(b) if b in others else b) for b in range(256)]
        control = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
        words = ["zq", *(f"w{n}" for n in range(vocab - 257 - len(control)))]
        self.file.add_tokenizer_model("gpt2")
        self.file.add_tokenizer_pre("qwen35")
        self.file.add_token_list(letters + words + control)
        self.file.add_token_types([1] * (vocab - len(control)) + [3] * len(control))
        self.file.add_token_merges(["z q"])
        self.file.add_eos_token_id(vocab - 1)
        self.file.add_chat_template(
            "{% for m in messages %}<|im_start|>{{ m.role }}\n"
            "{{ m.content }}<|im_end|>\n{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        )

    def add_attention(self, block: str, wide: bool) -> None:
        hidden, heads = self.shape.hidden, self.shape.heads
        self.packed(f"{block}.attn_q", heads * 512, hidden)
        self.packed(f"{block}.attn_k", self.shape.kv_heads * 256, hidden)
        self.packed(f"{block}.attn_v", self.shape.kv_heads * 256, hidden, wide=wide)
        self.packed(f"{block}.attn_output", hidden, heads * 256)
        self.filled(f"{block}.attn_q_norm.weight", 1, 256)
        self.filled(f"{block}.attn_k_norm.weight", 1, 256)

    def add_delta_net(self, block: str, wide: bool) -> None:
        hidden, heads = self.shape.hidden, self.shape.value_heads
        values = heads * 128
        self.packed(f"{block}.attn_qkv", 4096 + values, hidden, wide=wide)
        self.packed(f"{block}.attn_gate", values, hidden)
        self.packed(f"{block}.ssm_beta", heads, hidden)
        self.packed(f"{block}.ssm_alpha", heads, hidden)
        self.packed(f"{block}.ssm_out", hidden, values)
        self.dense(f"{block}.ssm_conv1d", 4096 + values, 4)
        self.filled(f"{block}.ssm_dt.bias", 0, heads)
        self.filled(f"{block}.ssm_a", -1, heads)
        self.filled(f"{block}.ssm_norm.weight", 1, 128)

    def add_mlp(self, block: str, wide: bool, suffix: str, *stack: int) -> None:
        hidden, width = self.shape.hidden, self.shape.feed_forward
        self.packed(f"{block}.ffn_gate{suffix}", *stack, width, hidden)
        self.packed(f"{block}.ffn_up{suffix}", *stack, width, hidden)
        self.packed(f"{block}.ffn_down{suffix}", *stack, hidden, width, wide=wide)

    def add_layer(self, layer: int) -> None:
        hidden, experts = self.shape.hidden, self.shape.experts
        block, wide = f"blk.{layer}", layer // 4 % 2 == 1
        self.filled(f"{block}.attn_norm.weight", 1, hidden)
        self.filled(f"{block}.post_attention_norm.weight", 1, hidden)
        if layer % 4 == 3:
            self.add_attention(block, wide)
        else:
            self.add_delta_net(block, wide)
        if experts:
            self.dense(f"{block}.ffn_gate_inp", experts, hidden)
            self.dense(f"{block}.ffn_gate_inp_shexp", hidden)
            self.add_mlp(block, wide, "_exps", experts)
        self.add_mlp(block, wide, "_shexp" if experts else "")

    def write(self) -> None:
        hidden, vocab = self.shape.hidden, self.shape.vocab
        self.add_settings()
        self.add_tokenizer()
        # A large embedding makes routing depend more on the token. It is still narrower
        # than uniform.
        self.packed("token_embd", vocab, hidden, gain=8 * math.sqrt(hidden))
        self.packed("output", vocab, hidden, wide=True)
        self.filled("output_norm.weight", 1, hidden)
        for layer in range(self.shape.layers):
            self.add_layer(layer)
        self.file.write_header_to_file()
        self.file.write_kv_data_to_file()
        self.file.write_tensors_to_file()
        self.file.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("mix", choices=MIXES)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    # It may be a real model, named by mistake.
    if options.output.exists():
        parser.error(f"{options.output} exists; delete it, or give another name")
    ModelWriter(SHAPES[options.size], options.mix, options.output).write()


if __name__ == "__main__":
    main()
