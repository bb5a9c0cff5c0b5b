"""What the CUDA kernels' 8-bit inputs do to a Llama checkpoint's perplexity, simulated in PyTorch.

The roundings are those of kernels/cuda/linear/quantise.cu. Weights are scaled by their largest
value, the head stays as it is, and one layer is in memory at a time.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional
from transformers import AutoTokenizer

Rounding = Callable[[Tensor], Tensor]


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


def fp8_inputs(x: Tensor) -> Tensor:
    runs = functional.pad(x, (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128))
    return scaled_e4m3(runs).flatten(-2)[..., : x.shape[-1]]


def fp4_inputs(x: Tensor, terms: int) -> Tensor:
    unit = torch.exp2(peak(x).log2().floor() - 10)
    rest = (x / unit).view(-1, 16)
    for _ in range(terms):
        rest -= fp4_term(rest)
    return x - rest.view(x.shape) * unit


WEIGHTS: dict[str, Rounding] = {"fp8": scaled_e4m3, "nvfp4": nvfp4_weights}
INPUTS: dict[str, dict[str, Rounding]] = {
    "fp8": {"bf16": lambda x: x, "E4M3": fp8_inputs},
    "nvfp4": {
        "bf16": lambda x: x,
        "two FP4 terms": partial(fp4_inputs, terms=2),
        "one FP4 term": partial(fp4_inputs, terms=1),
    },
}


def normed(x: Tensor, weight: Tensor, config: dict) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight.float(), config["rms_norm_eps"])


def layer(
    x: Tensor, weights: dict[str, Tensor], rounding: Rounding, config: dict
) -> Tensor:
    def project(inputs: Tensor, *names: str) -> list[Tensor]:
        rounded = rounding(inputs).bfloat16()
        return [
            functional.linear(rounded, weights[f"{name}_proj"]).float()
            for name in names
        ]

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


def losses(folder: Path, tokens: Tensor, format: str) -> dict[str, Tensor]:
    """Each token's negative log-likelihood, for each rounding of the inputs."""
    config = json.loads((folder / "config.json").read_text())
    file = safe_open(folder / "model.safetensors", "pt", str(tokens.device))
    table = file.get_tensor("model.embed_tokens.weight")
    states = dict.fromkeys(INPUTS[format], table[tokens].float())
    names = file.keys()
    for index in range(config["num_hidden_layers"]):
        own = (name for name in names if name.startswith(f"model.layers.{index}."))
        weights = {name.split(".")[-2]: file.get_tensor(name) for name in own}
        for name in [name for name in weights if name.endswith("_proj")]:
            weights[name] = WEIGHTS[format](weights[name].float()).bfloat16()
        for name, rounding in INPUTS[format].items():
            states[name] = layer(states[name], weights, rounding, config)

    head = table if config["tie_word_embeddings"] else file.get_tensor("lm_head.weight")

    def loss(state: Tensor, window: Tensor) -> Tensor:
        final = normed(state[:-1], file.get_tensor("model.norm.weight"), config)
        logits = functional.linear(final.bfloat16(), head).float()
        return functional.cross_entropy(logits, window[1:], reduction="none")

    return {
        name: torch.cat(list(map(loss, state, tokens)))
        for name, state in states.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("format", choices=WEIGHTS)
    parser.add_argument(
        "--windows", type=int, default=8, help="how many runs of 512 tokens"
    )
    parser.add_argument("--device", default="cpu", help="as PyTorch names it")
    arguments = parser.parse_args()
    torch.set_default_device(arguments.device)
    tokenizer = AutoTokenizer.from_pretrained(arguments.checkpoint)
    ids = tokenizer.encode(arguments.text.read_text(), verbose=False)
    tokens = torch.tensor(ids[: 512 * arguments.windows]).view(-1, 512)
    found = losses(arguments.checkpoint, tokens, arguments.format)
    for name, loss in found.items():
        rise = loss - found["bf16"]
        error = rise.std() / len(rise) ** 0.5
        print(
            f"{name}: {loss.mean().exp():.3f}, {rise.mean().expm1():+.2%} ± {error:.2%}"
        )


if __name__ == "__main__":
    main()
