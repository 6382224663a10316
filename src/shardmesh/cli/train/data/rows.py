"""The three kinds of row, and what makes a record one of them."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

from shardmesh.cli.common import Refusal
from shardmesh.cli.train.data.files import MAX_ROW, TOO_LONG, WANTED, DataFile, normal_name, read_records

_ROLES = ("system", "developer", "user", "assistant", "tool")

Message = dict[str, object]


class BadRow(Exception):
    """What is wrong with a row. Whoever knows its file and line makes a `Refusal` of it."""


@dataclass(frozen=True)
class Conversation:
    """`counted` has the indices of the messages that the loss counts."""

    messages: list[Message]
    counted: list[int]
    tools: list[object] | None = None


@dataclass(frozen=True)
class Completion:
    """A prompt and its answer, as two strings."""

    prompt: str
    completion: str

    def as_conversation(self) -> Conversation:
        return Conversation([_turn("user", self.prompt), _turn("assistant", self.completion)], [1])


@dataclass(frozen=True)
class Document:
    """Text that counts whole."""

    text: str


Row = Conversation | Completion | Document


def read_rows(file: DataFile) -> Iterator[tuple[str, Row]]:
    """Each row, after its place in the file."""
    for place, record in read_records(file):
        try:
            yield place, parse_row(record)
        except BadRow as error:
            raise file.refusal(place, error) from None


def holds_rows(file: DataFile) -> bool:
    """Whether the file begins as one for --data does. Prose may well have a line that says "text" or "messages"."""
    with contextlib.suppress(Refusal, StopIteration), contextlib.closing(read_records(file)) as records:
        _, record = next(records)
        fields = _fields(record) if isinstance(record, dict) else {}
        chats = str(fields.get("messages") or fields.get("conversations") or "")
        is_json = file.head().decode("utf-8-sig", "replace").lstrip().startswith(("{", "[", "PAR1"))
        is_exchange = {"prompt", "completion"} <= fields.keys() or {"role", "content"} <= fields.keys()
        return chats.startswith("[") or is_exchange or (is_json and "text" in fields)
    return False


def parse_row(record: object) -> Row:
    if not isinstance(record, dict):
        raise BadRow(f"it is {record!r:.40}, and not an object. {WANTED}")
    fields = {name: value for name, value in _fields(record).items() if value != ""}
    tools = _list(fields["tools"], "tools") if fields.get("tools") and _is_list(fields["tools"]) else None
    if "messages" in fields:
        return _conversation([], _messages(fields["messages"], "messages"), tools)
    if "prompt" in fields and "completion" in fields:
        prompt, completion = fields["prompt"], fields["completion"]
        if isinstance(prompt, list) or isinstance(completion, list):
            return _conversation(_turns(prompt, "prompt", "user"), _turns(completion, "completion", "assistant"), tools)
        return Completion(_text(prompt, '"prompt"'), _filled(completion, '"completion"'))
    if "text" in fields:
        return Document(_filled(fields["text"], '"text"'))
    if empty := [name for name in ("messages", "prompt", "completion", "text") if _fields(record).get(name) == ""]:
        raise BadRow(f'"{empty[0]}" is empty')
    found = ", ".join(f"{name!r:.30}" for name in list(fields)[:8])
    raise BadRow(f"it has {f'only {found}' if found else 'no values'}. {WANTED}")


def _fields(record: dict[str, object]) -> dict[str, object]:
    """A table gives every row every column, and null where it has no value."""
    return {normal_name(name): value for name, value in record.items() if value is not None}


def _conversation(context: list[Message], messages: list[Message], tools: list[object] | None) -> Conversation:
    counted = [
        len(context) + index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    everything = context + messages
    if sum(len(str(message["content"])) for message in everything) > MAX_ROW:
        raise BadRow(TOO_LONG)
    if not counted and any(message["role"] == "assistant" for message in messages):
        raise BadRow('each of its answers has "weight": 0, so there is nothing to learn')
    if not counted:
        raise BadRow('it has no message with the role "assistant", so there is nothing to learn')
    for index in counted:
        if not (str(everything[index]["content"]).strip() or everything[index].get("tool_calls")):
            raise BadRow(f"message {index + 1}, of the assistant, is empty")
    return Conversation(everything, counted, tools)


def _turns(value: object, name: str, role: str) -> list[Message]:
    return _messages(value, name) if isinstance(value, list) else [_turn(role, _text(value, f'"{name}"'))]


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _messages(value: object, name: str) -> list[Message]:
    return [_message(message, f"message {number}") for number, message in enumerate(_list(value, name), 1)]


def _message(value: object, name: str) -> Message:
    message = _fields(value) if isinstance(value, dict) else {}
    if "role" not in message or not ("content" in message or message.get("tool_calls")):
        raise BadRow(f'{name} needs a "role" and a "content", but is {value!r:.80}')
    role, content = normal_name(str(message["role"])), message.get("content", "")
    if role not in _ROLES:
        raise BadRow(f"{name} has the role {message['role']!r:.30}. The roles are {', '.join(_ROLES)}")
    if isinstance(content, list):
        parts = [_fields(part).get("text") if isinstance(part, dict) else None for part in content]
        if None in parts:
            raise BadRow(f"{name} has a part that is not text")
        content = "".join(_text(part, f"a part of {name}") for part in parts)
    return message | _turn(role, _text(content, f"the content of {name}"))


def _is_list(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _list(value: object, name: str) -> list[object]:
    """A cell of a table may hold a list as JSON."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list):
        raise BadRow(f'"{name}" must be a JSON list, but is {value!r:.60}')
    return value


def _filled(value: object, name: str) -> str:
    text = _text(value, name)
    if not text.strip():
        raise BadRow(f"{name} is empty")
    return text


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise BadRow(f"{name} must be a string, but is {value!r:.40}")
    if len(value) > MAX_ROW:
        raise BadRow(TOO_LONG)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        before = value[max(0, error.start - 20) : error.start]
        raise BadRow(f"{name} is not UTF-8, after {before!r}. Save the file again as UTF-8") from None
    return value
