"""What the CUDA kernels' 8-bit inputs do to a Llama checkpoint's perplexity, simulated in PyTorch.

The roundings are those of kernels/cuda/linear/quantise.cu and kernels/cuda/narrow. Weights are scaled
by their largest value, the head stays as it is, and one layer is in memory at a time.
"""

import argparse
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

Rounding = Callable[[Tensor], Tensor]

# `column_signs` of kernels/cuda/narrow/rotation.cuh.
COLUMN_SIGNS = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]


def bf16(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def groups_of(x: Tensor, size: int) -> Tensor:
    return functional.pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))


def peak(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True).clamp_min(1e-30)


def e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def e2m1(x: Tensor) -> Tensor:
    x = x.clamp(-6, 6)
    binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_min(1)
    bias = binade * (1.5 * 2**22)
    return x + bias - bias


def fp4_term(groups: Tensor) -> Tensor:
    scale = e4m3(peak(groups) / 6).clamp_min(2**-9)
    return e2m1(groups / scale) * scale


def scaled_e4m3(w: Tensor) -> Tensor:
    scale = peak(w) / 448
    return e4m3(w / scale) * scale


def nvfp4_weights(w: Tensor) -> Tensor:
    scale = w.abs().max() / (6 * 448)
    return fp4_term(w.view(-1, 16) / scale).view(w.shape) * scale


def q4_weights(w: Tensor) -> Tensor:
    """GGUF's Q4_1, whose groups are those of Q4_K."""
    groups = w.view(-1, 32)
    least = groups.amin(-1, keepdim=True)
    scale = peak(groups - least) / 15
    return (((groups - least) / scale).round_() * scale + least).view(w.shape)


@cache
def rotation(size: int) -> Tensor:
    """A sign for each column of a group, and then a Hadamard transform."""
    columns = range(size)
    signs = [
        COLUMN_SIGNS[c // 2 % 4] >> (c % 2 * 16 + 15 - c // 8 % 16) & 1 for c in columns
    ]
    flips = [[signs[c] + (c & r).bit_count() for r in columns] for c in columns]
    return (1 - torch.tensor(flips) % 2 * 2) / size**0.5


def int8(x: Tensor, size: int) -> Tensor:
    """It stays rotated, since the other factor's rotation cancels this one."""
    rotated = groups_of(x, size) @ rotation(size)
    scale = peak(rotated) / 127
    return rotated.div_(scale).round_().mul_(scale).flatten(-2)


def fp8_inputs(x: Tensor) -> Tensor:
    return scaled_e4m3(groups_of(x, 128)).flatten(-2)[..., : x.shape[-1]]


def fp4_inputs(x: Tensor, terms: int) -> Tensor:
    unit = torch.exp2(peak(x).log2().floor() - 10)
    rest = (x / unit).view(-1, 16)
    for _ in range(terms):
        rest -= fp4_term(rest)
    return x - rest.view(x.shape) * unit


class Kernel(NamedTuple):
    """What a kernel does to its inputs, and to the weights once they are in bf16."""

    inputs: Rounding
    weights: Rounding = lambda w: w


KERNELS = {
    "bf16": Kernel(bf16),
    "int8-128": Kernel(partial(int8, size=128), partial(int8, size=128)),
    "int8-256": Kernel(partial(int8, size=256), partial(int8, size=256)),
    "e4m3": Kernel(fp8_inputs),
    "fp4-two": Kernel(partial(fp4_inputs, terms=2)),
    "fp4-one": Kernel(partial(fp4_inputs, terms=1)),
}
WEIGHTS: dict[str, Rounding] = {
    "q4": q4_weights,
    "fp8": scaled_e4m3,
    "nvfp4": nvfp4_weights,
}


def normed(x: Tensor, weight: Tensor, config: dict) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight.float(), config["rms_norm_eps"])


def layer(
    x: Tensor, weights: dict[str, Tensor], rounding: Rounding, config: dict
) -> Tensor:
    def project(inputs: Tensor, *names: str) -> list[Tensor]:
        rounded = rounding(inputs)
        return [functional.linear(rounded, weights[f"{name}_proj"]) for name in names]

    size = config["hidden_size"] // config["num_attention_heads"]
    frequencies = config["rope_theta"] ** (-torch.arange(0, size, 2) / size)
    angles = torch.outer(torch.arange(x.shape[1]), frequencies).repeat(1, 2)

    def turned(heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return heads * angles.cos() + torch.cat([-high, low], -1) * angles.sin()

    parts = project(normed(x, weights["input_layernorm"], config), "q", "k", "v")
    query, key, value = (
        part.unflatten(-1, (-1, size)).transpose(1, 2) for part in parts
    )
    mixed = functional.scaled_dot_product_attention(
        turned(query), turned(key), value, is_causal=True, enable_gqa=True
    )
    x = x + project(mixed.transpose(1, 2).flatten(-2), "o")[0]
    gate, up = project(
        normed(x, weights["post_attention_layernorm"], config), "gate", "up"
    )
    return x + project(functional.silu(gate) * up, "down")[0]


def scores(
    folder: Path, tokens: Tensor, format: str, kernels: list[str]
) -> dict[str, Tensor]:
    """For each kernel, each token's negative log-likelihood and its divergence from bf16's."""
    config = json.loads((folder / "config.json").read_text())
    file = safe_open(folder / "model.safetensors", "pt", str(tokens.device))
    table = file.get_tensor("model.embed_tokens.weight").float()
    states = {name: list(table[tokens].split(4)) for name in ["bf16", *kernels]}
    names = file.keys()
    for index in range(config["num_hidden_layers"]):
        own = (name for name in names if name.startswith(f"model.layers.{index}."))
        weights = {name.split(".")[-2]: file.get_tensor(name) for name in own}
        projections = [name for name in weights if name.endswith("_proj")]
        stored = {
            name: bf16(WEIGHTS[format](weights[name].float())) for name in projections
        }
        for name, batches in states.items():
            kernel = KERNELS[name]
            weights |= {name: kernel.weights(w) for name, w in stored.items()}
            batches[:] = [layer(x, weights, kernel.inputs, config) for x in batches]

    tied = config["tie_word_embeddings"]
    head = table if tied else file.get_tensor("lm_head.weight").float()
    norm = file.get_tensor("model.norm.weight")
    found: dict[str, list[Tensor]] = {name: [] for name in states}
    for index, window in enumerate(tokens):
        for name, batches in states.items():
            final = normed(batches[index // 4][index % 4, :-1], norm, config)
            logprobs = functional.linear(bf16(final), head).log_softmax(-1)
            if name == "bf16":
                exact = logprobs
            loss = functional.nll_loss(logprobs, window[1:], reduction="none")
            divergence = (exact.exp() * (exact - logprobs)).sum(-1)
            found[name].append(torch.stack([loss, divergence]))
    return {name: torch.cat(parts, -1) for name, parts in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("format", choices=WEIGHTS)
    parser.add_argument("kernels", choices=KERNELS, nargs="+")
    parser.add_argument(
        "--windows", type=int, default=8, help="how many runs of 512 tokens"
    )
    parser.add_argument("--device", default="cpu", help="as PyTorch names it")
    arguments = parser.parse_args()
    torch.set_default_device(arguments.device)
    tokenizer = Tokenizer.from_file(str(arguments.checkpoint / "tokenizer.json"))
    ids = tokenizer.encode(arguments.text.read_text()).ids
    tokens = torch.tensor(ids[: 512 * arguments.windows]).view(-1, 512)
    found = scores(arguments.checkpoint, tokens, arguments.format, arguments.kernels)
    for name, (loss, divergence) in found.items():
        rise = loss - found["bf16"][0]
        error = rise.std() / len(rise) ** 0.5
        print(
            f"{name}: {loss.mean().exp():.3f}, {rise.mean().expm1():+.2%} ± {error:.2%},"
            f" KL divergence {divergence.mean():.5f}"
        )


if __name__ == "__main__":
    main()
