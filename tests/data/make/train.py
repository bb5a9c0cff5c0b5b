"""Trains one very small checkpoint of each family, in checkpoints/. A few minutes on one core.

Between them they have each way of saving a model: shards, a tied head, biases, scaled RoPE, experts
stacked and one by one, and a multimodal checkpoint. Arguments select models.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from stories import stories
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)

CHECKPOINTS = Path(__file__).parent.parent / "checkpoints"
STEPS, BATCH, LENGTH = 400, 4, 128
TEXT = stories(seed=0, count=4000)
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON: dict[str, Any] = {
    "vocab_size": 384,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
}
DENSE: dict[str, Any] = {"intermediate_size": 128}
EXPERTS: dict[str, Any] = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}


def llama() -> Any:
    rope = {"rope_type": "llama3", "rope_theta": 5000.0, "factor": 8.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 64}
    shape = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rope_parameters": rope,
    }
    flags = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**COMMON | DENSE | shape | flags)
    )


def qwen3() -> Any:
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 128}
    shape = {"head_dim": 128, "rope_parameters": rope}
    return transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**COMMON | DENSE | shape)
    )


def qwen3_moe() -> Any:
    flags = {"norm_topk_prob": True, "tie_word_embeddings": True}
    config = transformers.Qwen3MoeConfig(**COMMON | DENSE | EXPERTS | flags)
    return transformers.Qwen3MoeForCausalLM(config)


def hybrid(
    kinds: list[str], heads: tuple[int, int], widths: tuple[int, int]
) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    return {
        "num_hidden_layers": len(kinds),
        "layer_types": [f"{kind}_attention" for kind in kinds],
        "linear_num_key_heads": heads[0],
        "linear_num_value_heads": heads[1],
        "linear_key_head_dim": widths[0],
        "linear_value_head_dim": widths[1],
        "rope_parameters": rope
        | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    }


def qwen35() -> Any:
    text = COMMON | DENSE | hybrid(["linear", "full", "linear"], (2, 6), (32, 32))
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 64, "num_position_embeddings": 4}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    return transformers.Qwen3_5ForConditionalGeneration(config)


def qwen35_moe() -> Any:
    shape = hybrid(["linear", "full"], (1, 2), (128, 128)) | {
        "shared_expert_intermediate_size": 64
    }
    config = transformers.Qwen3_5MoeTextConfig(**COMMON | EXPERTS | shape)
    return transformers.Qwen3_5MoeForCausalLM(config)


def make_tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=376, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def train(model: Any, tokens: torch.Tensor) -> float:
    # Vectors start out uniform, where a mistake in their order would not show.
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
        if name.endswith("A_log"):
            parameter.data.uniform_(-4.0, -1.0)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, total_steps=STEPS)
    for _ in range(STEPS):
        starts = torch.randint(len(tokens) - LENGTH, (BATCH, 1))
        batch = tokens[starts + torch.arange(LENGTH)]
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return float(loss.detach())


def main() -> None:
    torch.set_num_threads(1)
    tokenizer = make_tokenizer()
    tokens = torch.tensor(tokenizer(TEXT).input_ids)
    COMMON.update(bos_token_id=None, eos_token_id=tokenizer.eos_token_id)
    recipes: list[tuple[str, Any, dict[str, Any]]] = [
        ("llama", llama, {"max_shard_size": "200KB"}),
        ("qwen3", qwen3, {}),
        ("qwen3-moe", qwen3_moe, {}),
        ("qwen3.5", qwen35, {}),
        ("qwen3.5-moe", qwen35_moe, {"save_original_format": False}),
    ]
    for name, build, saving in recipes:
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        torch.manual_seed(0)
        model, folder = build(), CHECKPOINTS / name
        print(name, "loss", train(model, tokens), flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        model.to(torch.bfloat16).save_pretrained(folder, **saving)
        tokenizer.save_pretrained(folder)
        saved = folder / "tokenizer.json"
        saved.write_text(
            json.dumps(json.loads(saved.read_text()), ensure_ascii=False) + "\n"
        )


if __name__ == "__main__":
    main()
