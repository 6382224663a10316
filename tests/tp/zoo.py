"""Tiny models of many architectures, with sizes that divide by nothing, and a loss for each."""

import torch
import transformers as hf

from tests import models
from tests.tp.parity import randomised

COMMON = {"vocab_size": models.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 24, "intermediate_size": 35, "num_hidden_layers": 2, "num_attention_heads": 6, **COMMON}
GROUPED = {**SIZES, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4}
ROUTED = {**GROUPED, "intermediate_size": 12, "num_experts_per_tok": 2}
BART = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 35))}

ARCHITECTURES = {
    "llama": (hf.AutoModelForCausalLM, GROUPED),
    "qwen3": (hf.AutoModelForCausalLM, {**GROUPED, "tie_word_embeddings": True}),
    "phi3": (hf.AutoModelForCausalLM, GROUPED),
    "gpt2": (hf.AutoModelForCausalLM, {"n_embd": 20, "n_layer": 2, "n_head": 5, **COMMON}),
    "bert": (hf.AutoModelForMaskedLM, SIZES),
    "qwen2": (hf.AutoModelForCausalLM, {**SIZES, "num_key_value_heads": 3}),
    "gemma2": (hf.AutoModelForCausalLM, {**GROUPED, "sliding_window": 4, "attn_implementation": "eager"}),
    "olmo2": (hf.AutoModelForCausalLM, GROUPED),
    "opt": (hf.AutoModelForCausalLM, {**SIZES, "ffn_dim": 35, "word_embed_proj_dim": 24}),
    "gpt_neox": (hf.AutoModelForCausalLM, {**SIZES, "hidden_size": 48}),
    "bloom": (hf.AutoModelForCausalLM, {"hidden_size": 24, "n_layer": 2, "n_head": 6, **COMMON}),
    "falcon": (hf.AutoModelForCausalLM, {**SIZES, "ffn_hidden_size": 35}),
    "mixtral": (hf.AutoModelForCausalLM, {**ROUTED, "num_local_experts": 5, "output_router_logits": True}),
    "qwen3_moe": (hf.AutoModelForCausalLM, {**ROUTED, "num_experts": 3, "moe_intermediate_size": 8}),
    "t5": (hf.AutoModelForSeq2SeqLM, {"d_model": 24, "d_kv": 4, "d_ff": 35, "num_layers": 2, "num_heads": 5, **COMMON}),
    "bart": (hf.AutoModelForSeq2SeqLM, {"d_model": 32, **BART, **COMMON}),
    "vit": (hf.AutoModelForImageClassification, {**SIZES, "image_size": 8, "patch_size": 4, "num_labels": 3}),
}


def build(name, layers=2, **overrides):
    auto, settings = ARCHITECTURES[name]
    settings = settings | {key: layers for key in ("num_hidden_layers", "n_layer", "num_layers") if key in settings}
    config = hf.AutoConfig.for_model(name, **settings | overrides)
    for key, value in vars(config).items():
        if "drop" in key and isinstance(value, float) and key not in overrides:
            setattr(config, key, 0.0)
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 1
    torch.manual_seed(0)
    return randomised(auto.from_config(config))


def loss(model, seed=0, padded=False):
    ids = models.tokens(seed).to(next(model.parameters()).device)
    if model.main_input_name == "pixel_values":
        pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
        return model(pixels.to(ids.device), labels=ids[:, 0] % 3).loss
    if not padded:
        return model(ids, labels=ids).loss
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss
