"""From files as people save them to the tokens that the loss counts."""

import json
import re
import time
from pathlib import Path

import pyarrow.parquet
import pytest
from rich.progress import Progress

import shardmesh as sm
from shardmesh.cli.common import Refusal
from shardmesh.cli.train.data import encoding, files
from shardmesh.cli.train.data.cache import cache_folder
from shardmesh.cli.train.data.files import MAX_ROW, data_file
from shardmesh.cli.train.data.packing import Packs, pack_rows
from shardmesh.cli.train.data.rows import holds_rows, read_rows
from shardmesh.cli.train.data.sharing import once_per_host
from tests.cli.support import TEMPLATE, byte_tokenizer, chat, write_rows

ROWS = [{"prompt": "Who; is,\nhe?", "completion": "007"}, {"prompt": "2020-01-01", "completion": "NA"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'prompt,completion\n"Who; is,\nhe?",007\n2020-01-01,NA\n'


def rows_of(path):
    with data_file("--data", path) as file:
        return [row for _, row in read_rows(file)]


def packs_of(path, tokenizer, seq_len=512):
    with data_file("--data", path) as file, cache_folder() as cache:
        return Packs(pack_rows(file, encoding.encode_rows(file, tokenizer, cache, Progress(disable=True)), seq_len))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\ufeff\n" + LINES.replace("\n", "\r\n \r\n")),
        ("a.jsonl", LINES.replace('{"prompt"', '{"id": [1], "messages": null, "PROMPT"').rstrip()),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("no suffix", json.dumps(ROWS)),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n"),
        ("a.CSV", '[Draft] answers;;\n\nId; Prompt ;Completion\n1;"Who; is,\nhe?";007\n\n2;2020-01-01;NA;\n'),
        ("a.csv", CSV.replace(",c", ", c").replace(",0", ", 0").replace(",N", ", N")),
        ("a.csv", "Text,\n,\n" + CSV),
        ("a.tsv", 'prompt\tcompletion\n"Who; is,\nhe?"\t007\n2020-01-01\tNA'),
    ],
)
def test_how_a_file_was_saved_changes_nothing(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert [vars(row) for row in rows_of(tmp_path / name)] == ROWS


def test_conversations_in_every_format(tmp_path):
    shouted = [{"ROLE": "User", "Content": "a"}, {"ROLE": "ASSISTANT", "Content": "b"}]
    write_rows(tmp_path / "a.jsonl", [{"Messages": shouted, "prompt": "unused"}])
    (tmp_path / "a.csv").write_text('messages\n"{}"'.format(json.dumps(shouted).replace('"', '""')))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"Messages": shouted, "id": 1}]), tmp_path / "a [1].parquet")
    for path in tmp_path.iterdir():
        assert [row.messages for row in rows_of(path)] == [chat("a", "b")]


def test_rows_that_straddle_the_reader_s_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW", 70)
    (tmp_path / "a").write_text(json.dumps(ROWS * 50, indent=1) + " " * 200)
    assert [vars(row) for row in rows_of(tmp_path / "a")] == ROWS * 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '\n{"prompt": "a", "comp\n' + LINES, "line 4: it is not valid JSON"),
        (json.dumps(ROWS, indent=1)[:-1], "cut off"),
        (LINES + '{"question": "a"}', "line 3: it has only 'question'"),
        (LINES + '{"prompt": "a", "completion": 7}', 'line 3: "completion" must be a string'),
        (LINES + '{"prompt": "a", "completion": "caf\udce9"}', 'line 3: "completion" is not UTF-8'),
        (LINES + json.dumps({"text": "a" * MAX_ROW}), "line 3: it is longer than"),
        (LINES + json.dumps({"text": "a" * 3 * MAX_ROW}), "line 3: it is longer than"),
        (LINES + '{"a":' * 100_000, "line 3: its JSON is nested"),
        (json.dumps({"messages": chat("a")}), 'line 1: it has no message with the role "assistant"'),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 0}]}', 'has "weight": 0'),
        (json.dumps({"messages": chat("a", " ")}), "message 2, of the assistant, is empty"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "the role 'bot'"),
        ('{"messages": [{"from": "human", "value": "a"}]}', 'needs a "role"'),
        (CSV + "a,b,c\n", "line 5: it has 3 cells"),
        (CSV + 'a,"b\nc,d\n', "line 5: its quotes"),
        (CSV + "a,\n", 'line 5: "completion" is empty'),
        ("question,answer\na,b", "it begins 'question,answer'"),
        ("text,Text\na,b", "two columns"),
        ("t\0e\0", "UTF-16"),
        ("PAR1 cut off", "not a whole Parquet file"),
        ("\n\n", "has no rows"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_row_is_named(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(Refusal, match=re.escape(message)):
        packs_of(tmp_path / "a", byte_tokenizer())


@pytest.mark.parametrize("content", ["text\nis a word", "messages\nwere sent", "[1] A note", '{"a": 1}', "a\0"])
def test_prose_is_not_taken_for_rows(tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    with data_file("--text", tmp_path / "a.txt") as file:
        assert not holds_rows(file)


THINKING = TEMPLATE.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
CALLING = TEMPLATE.replace("m.content", "m.content + (m.tool_calls | tojson if m.tool_calls else '')")
TRIMMING = TEMPLATE.replace("m.content", "(m.content | trim)")
OPENING = TEMPLATE.replace("m.content", "('<think></think>' if loop.last and loop.index > 1 else '') + m.content")
CALL = [*chat("a"), {"role": "assistant", "tool_calls": [1]}, {"role": "tool", "content": "c"}, chat("", "d")[1]]


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (TEMPLATE, {"messages": chat("a", " a\n")}, "<s>user\na</s>\n<s>assistant\n« a\n</s>»\n"),
        (TEMPLATE, {"prompt": "a", "completion": "b"}, "<s>user\na</s>\n<s>assistant\n«b</s>»\n"),
        (TRIMMING, {"messages": chat("a", "\nb\n")}, "<s>user\na</s>\n<s>assistant\n«b</s>»\n"),
        (
            OPENING,
            {"messages": chat("a", "b", "c", "d")},
            "<s>user\na</s>\n<s>assistant\n«b</s>»\n<s>user\nc</s>\n<s>assistant\n«<think></think>d</s>»\n",
        ),
        (TEMPLATE, {"text": "abc"}, "a«bc</s>»"),
        (None, {"prompt": "a=", "completion": "b"}, "a=«b</s>»"),
        (
            "{% for m in messages %}{{ m.content | trim }}</s>{% endfor %}",
            {"prompt": chat("a", "b", "c"), "completion": chat("", " d ")[1:]},
            "a</s>b</s>c</s>«d</s>»",
        ),
        (
            "{% for m in messages %}{{ '\\n' + m.role[0] + ': ' + m.content }}{% endfor %}",
            {"messages": chat("a", "b", "c", "d")},
            "\nu: a\na: «b\n»u: c\na: «d</s>»",
        ),
        (
            THINKING,
            {"messages": chat("a", "<think>x</think>b", "c", "<think>y</think>d")},
            "<s>user\na</s>\n<s>assistant\n«b</s>»\n<s>user\nc</s>\n<s>assistant\n«<think>y</think>d</s>»\n",
        ),
        (
            CALLING,
            {"messages": CALL},
            "<s>user\na</s>\n<s>assistant\n«[1]</s>»\n<s>tool\nc</s>\n<s>assistant\n«d</s>»\n",
        ),
    ],
)
def test_what_the_loss_counts(tmp_path, template, row, expected):
    tokenizer = byte_tokenizer(template)
    [example] = packs_of(write_rows(tmp_path / "a", [row]), tokenizer)[0]
    pieces = [tokenizer.decode([token]) for token in example.tokens.tolist()]
    marked = "".join(f"«{piece}»" if counted else piece for piece, counted in zip(pieces, example.counted))
    assert marked.replace("»«", "") == expected


def test_packs_are_nearly_full_and_hold_every_row_once(tmp_path):
    texts = [f"{index}:" + "a" * (index * 37 % 150) for index in range(1500)]
    tokenizer = byte_tokenizer()
    packs = packs_of(write_rows(tmp_path / "a", [{"text": text} for text in texts]), tokenizer, 256)
    sizes = [sum(len(row.tokens) for row in packs[index]) for index in range(len(packs))]
    assert max(sizes) <= 256 and sum(sizes) > 0.97 * 256 * len(sizes)
    found = [tokenizer.decode(row.tokens[:-1].tolist()) for index in range(len(packs)) for row in packs[index]]
    assert sorted(found) == sorted(texts)


def test_the_cache_serves_only_the_same_rows_and_tokenizer(tmp_path, monkeypatch):
    path, calls, examples = write_rows(tmp_path / "a", ROWS), [], encoding._examples
    monkeypatch.setattr(encoding, "_examples", lambda *args: calls.append(1) or examples(*args))
    first = packs_of(path, byte_tokenizer()).facts
    assert packs_of(path, byte_tokenizer(), 100).facts["hash"] == first["hash"] and len(calls) == 1
    with cache_folder() as cache:
        Path(cache, first["encoded"], "tokens.bin").write_bytes(b"")
    assert packs_of(path, byte_tokenizer()).facts == first and len(calls) == 2
    assert packs_of(path, byte_tokenizer(TEMPLATE + " ")).facts["hash"] != first["hash"]
    path.write_text(LINES.replace("007", "008"))
    assert packs_of(path, byte_tokenizer()).facts["hash"] != first["hash"]


def test_a_cache_that_cannot_be_made_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(write_rows(tmp_path / "a", ROWS)))
    assert packs_of(tmp_path / "a", byte_tokenizer()).facts["rows"] == 2


def test_preparing_may_outlast_the_timeout(ranks):
    def run(world):
        return once_per_host(world, lambda: time.sleep(2.5) or f"by rank {world.rank}")

    assert ranks(run, 2, backend=None, config=sm.CommunicationConfig(timeout=2)) == ["by rank 0"] * 2
