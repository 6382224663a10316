"""Tiny transformers models with sizes that divide by nothing."""

import tokenizers
import torch
import transformers

VOCABULARY = 61
TEXT = "the quick [red]brown[/red] fox jumps over the lazy dog\n" * 20


def llama(**overrides):
    settings = {"hidden_size": 24, "intermediate_size": 35, "num_hidden_layers": 2, "num_attention_heads": 6}
    settings |= {
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 64,
        "initializer_range": 0.2,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | overrides))


def gpt2(**overrides):
    settings = {
        "n_embd": 20,
        "n_layer": 2,
        "n_head": 5,
        "vocab_size": VOCABULARY,
        "n_positions": 64,
        "initializer_range": 0.2,
    }
    settings |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings | overrides))


def tokens(seed, batch=2, length=7):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def save_llama(path):
    """A folder like one from the hub, with a tokenizer for the words of TEXT."""
    words = {word: index for index, word in enumerate(["?", "<s>", "</s>", *dict.fromkeys(TEXT.split())])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    torch.manual_seed(0)
    llama().save_pretrained(path)
    return path
