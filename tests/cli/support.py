"""Small chat models and conversations, and the loss of plain transformers on them."""

import json

import huggingface_hub.constants  # noqa: F401  It finds its cache now, before a test moves XDG_CACHE_HOME.
import tokenizers
import torch
import transformers

from shardmesh.cli import main
from tests import models

TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m.role + '\\n' + m.content + '</s>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\\n' }}{% endif %}"
)


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


CHATS = [
    chat("Hi", "Hello!"),
    chat("Say yes", "yes", "yes", "assistant"),
    chat("2+2?", "4", system="Be brief."),
    chat("Café ☕?", "Oui 😀"),
    chat("Hi", "Hello!"),
    chat("Hi", "Hey.\n\nYou?"),
    chat("3+2?", "5", system="Be brief."),
]


def byte_tokenizer(template=TEMPLATE):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *alphabet])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special)


def save_chat_model(path, tokenizer=None, config=None):
    tokenizer = tokenizer or byte_tokenizer()
    torch.manual_seed(0)
    if config is None:
        model = models.llama(vocab_size=len(tokenizer), max_position_embeddings=512)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    for part in (model, tokenizer):
        part.save_pretrained(path)
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def train(*arguments):
    try:
        return main(["train", "--backend", "simulated", "--cpu", *map(str, arguments)])
    except SystemExit as stop:
        return stop.code


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def plain_loss(model, tokenizer, chats, ending, seq_len=None):
    """The mean loss of each conversation alone, and its number of tokens. `ending` is what ends an answer."""
    total = count = 0
    for messages in chats:
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        labels = [-100] * len(ids)
        for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, tokenize=False)
            answered = prompt + messages[index]["content"] + ending
            start, end = (len(tokenizer.encode(text, add_special_tokens=False)) for text in (prompt, answered))
            labels[start:end] = ids[start:end]
        ids, labels = torch.tensor([ids[:seq_len]]), torch.tensor([labels[:seq_len]])
        if counted := int((labels != -100).sum()):
            total, count = total + model(ids, labels=labels, use_cache=False).loss * counted, count + counted
    return total / count, count
