"""Tiny models of transformers' causal language architectures, made by shrinking each default config."""

import dataclasses
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.models import VOCABULARY
from tests.tp.parity import randomised

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# More parameters than this mean that some setting was not shrunk.
LARGEST = 3_000_000
WIDTH, HEADS, HEAD_WIDTH, EXPERTS = 48, 6, 8, 6

_LAYERS = re.compile(r"(num|n|(num_)?(en|de)coder)_(hidden_)?layers?|depth|num_blocks|num_layers_per_stack")
# The first pattern that matches a setting's whole name gives its value. Three KV heads divide unevenly on two ranks,
# and windows and chunks are shorter than the sequences.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(mamba|n_mamba)_(n_|num_)?heads": 2 * WIDTH // HEAD_WIDTH,
    r".*(key_value|kv|linear_num_key)_heads|num_query_groups": HEADS // 2,
    r"(.*_)?(n|num|attention|value)_heads?": HEADS,
    r"qk_(nope|rope)_head_dim|rotary_dim": HEAD_WIDTH // 2,
    r".*head_?(dim|size)|(.*_)?(d|dim)_(head|kv)|kv_channels": HEAD_WIDTH,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*(intermediate|ffn|feed_forward)_(.*_)?(size|dim)(_mlp)?|intermediate_size_mlp|d_?ff|dim_ff|d_inner|mlp_dim": 40,
    r"(.*_)?hidden_size(_global)?|d_model|n_embd|emb_dim|.*embed(ding)?_(proj_)?(dim|size)|lru_width": WIDTH,
    r"(moe_num|n_routed|num|num_local)_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|zero_expert_num|o_groups|n_groups": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r".*_(low)?rank|.*(d_state|state_size)|hidden_size_per_layer_input|.*_mid_dim|depthwise_.*_channel": 8,
    r"(sliding|attention|keep)_window(_size)?|.*chunk_size|local_attention|index_topk": 4,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length|max_(source|target)_positions": 128,
}
# Settings that the patterns cannot get right, by the type of a config or of a part of one.
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": HEAD_WIDTH, "budget": 4, "compress_ratio": 2}
_QWEN4 = {f"indexer_{key}": value for key, value in _INDEXER.items()}
_HYBRID = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_DOTS = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "q_lora_rank": 8, "kv_lora_rank": 8}
_DOTS |= {"head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 8}
EXCEPTIONS = {
    **dict.fromkeys(["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"], _QWEN4),
    **{name: {"head_dim": HEAD_WIDTH} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": VOCABULARY},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {**_ROPE, "mrope_section": [1, 1, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 3, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "dots3_note_text": {"num_key_value_heads": HEADS, **{f"swa_{key}": value for key, value in _DOTS.items()}},
    "gemma3n_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "sliding_attention"],
        "num_kv_shared_layers": 1,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0],
        "intermediate_size": 40,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": HEAD_WIDTH // 2, "num_layers": 1},
    "mamba2": {"num_heads": 2 * WIDTH // HEAD_WIDTH},
    "nemotron": {"num_key_value_heads": HEADS // 2},
    "phi4_multimodal_audio": {"nemo_conv_channels": 8, "ext_pw_out_channel": WIDTH},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {**_HYBRID, "n_mamba_heads": 2},
    "zamba2": _HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(name, **settings):
    return transformers.AutoConfig.for_model(name, **_shrunk(transformers.AutoConfig.for_model(name)) | settings)


def build(name, **settings):
    """The model in training mode, with no dropout, and with no weight left at a value that could hide a fault."""
    config = tiny_config(name, **settings)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > LARGEST:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return randomised(model).train()


def _shrunk(config):
    """The arguments for a small config like this one. Settings that it derives are left for it to derive again."""
    count = next((n for key, n in vars(config).items() if _LAYERS.fullmatch(key) and type(n) is int), None)
    tables = {key: value for key, value in vars(config).items() if isinstance(value, list) and len(value) == count}
    kept = _one_layer_of_each_kind(tables)
    settings = {}
    for field in dataclasses.fields(config):
        key, value = field.name, vars(config).get(config.attribute_map.get(field.name, field.name))
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = {"model_type": value.model_type, **_shrunk(value)}
        elif key in tables and key.endswith(("types", "type", "pattern", "no_rope_layers", "list", "theta")):
            settings[key] = [value[index] for index in kept]
        elif type(value) is float and re.search("drop|jitter|noise", key):
            settings[key] = 0.0
        elif key.endswith(("token_id", "token_index")) and value is not None:
            settings[key] = 0 if key.startswith("pad") else 1 if key.startswith(("bos", "decoder")) else 2
        elif type(value) is int and value > 0 and field.default is not None:
            size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), value)
            settings[key] = len(kept) if _LAYERS.fullmatch(key) else size
    if vars(config).get("num_key_value_heads", 0) == vars(config).get("num_attention_heads"):
        settings["num_key_value_heads"] = HEADS
    if hasattr(config, "is_decoder"):
        settings["is_decoder"] = True
    return settings | EXCEPTIONS.get(config.model_type, {})


def _one_layer_of_each_kind(tables):
    kinds = list(zip(*(table for key, table in tables.items() if key.endswith(("types", "type")))))
    kept = sorted({kinds.index(kind) for kind in kinds})
    return kept if len(kept) > 1 else [0, 1]
