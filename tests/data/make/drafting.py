"""Trains a drafting (MTP) head for each Qwen3.5 checkpoint, and records what it computes.

transformers has no such head, so this one is written out in plain PyTorch. Run it after train.py.
The text models stay as they are.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from goldens import rounded, save
from safetensors.torch import load_file, save_file
from stories import stories
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

CHECKPOINTS = Path(__file__).parent.parent / "checkpoints"
WINDOWS, STEPS, BATCH, LENGTH = 200, 300, 4, 128
DRAFTS, PROMPT, REPLY = 3, 12, 96
LAYER = "mtp.layers.0."


class Head:
    """One gated attention layer over each hidden state and the token that follows it."""

    def __init__(self, model: Any, weights: dict[str, Tensor]) -> None:
        self.model, self.config, self.weights = model, model.config, weights

    def norm(self, x: Tensor, name: str) -> Tensor:
        unit = x / (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt()
        return unit * (1 + self.weights[f"{name}.weight"])

    def project(self, x: Tensor, name: str) -> Tensor:
        return x @ self.weights[f"{LAYER}{name}.weight"].T

    def rotate(self, x: Tensor) -> Tensor:
        rope = self.config.rope_parameters
        pairs = int(x.shape[-1] * rope["partial_rotary_factor"]) // 2
        frequencies = rope["rope_theta"] ** (-torch.arange(pairs) / pairs)
        angles = torch.arange(x.shape[-2])[:, None] * frequencies
        a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    def attention(self, x: Tensor) -> Tensor:
        def heads(name: str, width: int) -> Tensor:
            rows = self.project(x, f"self_attn.{name}")
            return rows.unflatten(-1, (-1, width)).transpose(-2, -3)

        width = self.config.head_dim
        query, gate = heads("q_proj", 2 * width).chunk(2, -1)
        query = self.rotate(self.norm(query, f"{LAYER}self_attn.q_norm"))
        key = self.rotate(self.norm(heads("k_proj", width), f"{LAYER}self_attn.k_norm"))
        mixed = F.scaled_dot_product_attention(
            query, key, heads("v_proj", width), is_causal=True, enable_gqa=True
        )
        gated = (mixed * gate.sigmoid()).transpose(-2, -3).flatten(-2)
        return self.project(gated, "self_attn.o_proj")

    def dense(self, x: Tensor, name: str) -> Tensor:
        gate, up = (self.project(x, f"{name}.{half}_proj") for half in ["gate", "up"])
        return self.project(F.silu(gate) * up, f"{name}.down_proj")

    def experts(self, x: Tensor) -> Tensor:
        scores = self.project(x, "mlp.gate")
        best = scores.topk(self.config.num_experts_per_tok)
        shares = torch.zeros_like(scores).scatter(
            -1, best.indices, best.values.softmax(-1)
        )
        first = self.weights[f"{LAYER}mlp.experts.gate_up_proj"]
        second = self.weights[f"{LAYER}mlp.experts.down_proj"]
        gate, up = torch.einsum("bth,eih->btei", x, first).chunk(2, -1)
        routed = torch.einsum("btei,ehi,bte->bth", F.silu(gate) * up, second, shares)
        score = self.project(x, "mlp.shared_expert_gate").sigmoid()
        return routed + score * self.dense(x, "mlp.shared_expert")

    def __call__(self, hidden: Tensor, following: Tensor) -> Tensor:
        """The state from which the text model's head predicts the token after `following`."""
        embedded = self.model.get_input_embeddings()(following)
        halves = [
            self.norm(embedded, "mtp.pre_fc_norm_embedding"),
            self.norm(hidden, "mtp.pre_fc_norm_hidden"),
        ]
        x = torch.cat(halves, -1) @ self.weights["mtp.fc.weight"].T
        x = x + self.attention(self.norm(x, f"{LAYER}input_layernorm"))
        h = self.norm(x, f"{LAYER}post_attention_layernorm")
        has_experts = f"{LAYER}mlp.gate.weight" in self.weights
        x = x + (self.experts(h) if has_experts else self.dense(h, "mlp"))
        return self.norm(x, "mtp.norm")

    def draft(self, hidden: Tensor, following: list[int]) -> list[int]:
        """Each further draft takes the head's own state in place of the text model's."""
        tokens = list(following)
        for _ in range(DRAFTS):
            state = self(hidden, torch.tensor([tokens]))[:, -1:]
            tokens.append(int(self.model.lm_head(state).argmax()))
            hidden = torch.cat([hidden, state], 1)
        return tokens[len(following) :]


def final_states(model: Any, tokens: Tensor) -> Tensor:
    return model.model(tokens, use_cache=False).last_hidden_state


def untrained(tensors: dict[str, Tensor], width: int) -> dict[str, Tensor]:
    """Random weights in the shapes of the text model's attention layer."""
    shapes = {"mtp.fc.weight": torch.Size([width, 2 * width])}
    for norm in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]:
        shapes[f"mtp.{norm}.weight"] = torch.Size([width])
    for name, tensor in sorted(tensors.items()):
        if "visual" not in name and ".layers.1." in name:
            shapes[LAYER + name.split(".layers.1.")[1]] = tensor.shape
    return {
        name: torch.randn(shape) * (0.2 if len(shape) == 1 else 0.08)
        for name, shape in shapes.items()
    }


def train(head: Head, tokens: Tensor) -> None:
    """Teaches the head the text model's own predictions, for a first and a second draft."""
    windows = tokens[
        torch.randint(len(tokens) - LENGTH, (WINDOWS, 1)) + torch.arange(LENGTH)
    ]
    states = final_states(head.model, windows)
    weights = [weight.requires_grad_() for weight in head.weights.values()]
    optimiser = torch.optim.AdamW(weights, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, total_steps=STEPS)
    for _ in range(STEPS):
        batch = torch.randint(WINDOWS, (BATCH,))
        state, wanted = states[batch], head.model.lm_head(states[batch]).softmax(-1)
        for ahead in [1, 2]:
            state = head(state.detach()[:, :-1], windows[batch, ahead:])
            logits = head.model.lm_head(state)
            F.cross_entropy(logits.mT, wanted[:, ahead:].mT).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def predictions(head: Head, tokens: list[int], count: int) -> dict[str, Any]:
    """The head's results for each token from the third on, and its drafts after the last."""
    ids = torch.tensor([tokens])
    hidden = final_states(head.model, ids)[:, :-2]
    states = head(hidden, ids[:, 1:-1])
    logits = head.model.lm_head(states)[0, :, :count]
    best = logits.topk(2)
    further = head(torch.cat([hidden, states[:, -1:]], 1), ids[:, 1:])
    return {
        "tokens": tokens,
        "log_probs": rounded(logits.log_softmax(-1).gather(1, ids[0, 2:, None])[:, 0]),
        "top": best.indices[:, 0].tolist(),
        "leads": rounded(best.values[:, 0] - best.values[:, 1]),
        "last_logits": rounded(logits[-1]),
        "further_logits": rounded(head.model.lm_head(further)[0, -1, :count]),
    }


def speculation(head: Head, prompt: list[int]) -> dict[str, Any]:
    """A greedy reply, and how many of the head's drafts the text model accepts on the way."""
    ids = head.model.generate(
        torch.tensor([prompt]), max_new_tokens=REPLY, do_sample=False
    )
    tokens, hidden = ids[0].tolist(), final_states(head.model, ids)
    known, drafted, accepted = len(prompt) + 1, 0, 0
    while known + DRAFTS < len(tokens):
        drafts = head.draft(hidden[:, : known - 1], tokens[1:known])
        wrong = [at for at in range(DRAFTS) if drafts[at] != tokens[known + at]]
        kept = min(wrong, default=DRAFTS)
        known, drafted, accepted = known + kept + 1, drafted + DRAFTS, accepted + kept
    print(f"{accepted} of {drafted} drafts accepted")
    reply = tokens[len(prompt) :]
    return {"prompt": prompt, "reply": reply, "drafted": drafted, "accepted": accepted}


def main() -> None:
    torch.set_num_threads(1)
    for name in ["qwen3.5", "qwen3.5-moe"]:
        torch.manual_seed(0)
        folder = CHECKPOINTS / name
        tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model.eval().requires_grad_(False)
        tensors = load_file(folder / "model.safetensors")
        head = Head(model, untrained(tensors, model.config.hidden_size))
        train(head, torch.tensor(tokenizer(stories(0, 1000)).input_ids))
        stored = {key: it.detach().bfloat16() for key, it in head.weights.items()}
        save_file(tensors | stored, folder / "model.safetensors", {"format": "pt"})

        head = Head(model, {key: it.float() for key, it in stored.items()})
        text = stories(1, 4)
        scored = predictions(head, tokenizer(text).input_ids, len(tokenizer))
        prompts = [tokenizer(stories(seed, 1)).input_ids[:PROMPT] for seed in [2, 3, 4]]
        replies = [speculation(head, prompt) for prompt in prompts]
        golden = {
            "document": {"text": text} | scored,
            "drafts": DRAFTS,
            "replies": replies,
        }
        save(f"{name}-drafting", golden)


if __name__ == "__main__":
    main()
