"""What a model writes after a prompt."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from shardmesh.cli.train.data.chat import ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

SAMPLE_TOKENS, SAMPLE_BYTES = 40, 200


@torch.no_grad()
def continue_bytes(model: nn.Module, prompt: list[int], window: int, device: torch.device) -> str:
    """The prompt, and what the built-in model draws after it. Ranks draw alike, since they share their random state."""
    model.eval()
    tokens = list(prompt)
    for _ in range(SAMPLE_BYTES):
        logits = model(torch.tensor([tokens[-window:]], device=device))
        tokens.append(int(torch.multinomial((logits[:, -1].float() / 0.7).softmax(-1), 1)))
    return bytes(tokens).decode(errors="replace")


@torch.no_grad()
def continue_tokens(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", prompt: list[int], limit: int, device: torch.device
) -> list[int]:
    """The most likely tokens after the prompt, of which the model takes `limit` in all, or any number for 0."""
    model.eval()
    room = min(SAMPLE_TOKENS, limit - len(prompt)) if limit else SAMPLE_TOKENS
    if room < 1:
        return []
    stops = _stop_tokens(model, tokenizer.eos_token_id)
    tokens = torch.tensor([prompt], device=device)
    options = {"max_new_tokens": room, "do_sample": False, "eos_token_id": stops or None}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, len(prompt) :].tolist()


def stop_after_answers(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> None:
    """Makes `generate` stop at the token that ends the template's answers, which a base model knows nothing of."""
    stops = _stop_tokens(model, ChatTemplate(tokenizer).stop_token)
    if stops != _stop_tokens(model):
        model.generation_config.eos_token_id = stops


def _stop_tokens(model: "PreTrainedModel", another: int | None = None) -> list[int]:
    own = model.generation_config.eos_token_id
    tokens = (*(own if isinstance(own, list) else [own]), another)
    return [token for token in dict.fromkeys(tokens) if token is not None]
