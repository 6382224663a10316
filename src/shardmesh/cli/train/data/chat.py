"""A conversation as its chat template writes it, and where in that text the assistant speaks.

Few templates mark the assistant's turns, so marks are never relied on. The conversation is written twice: as it is, and
with a marker at each end of every answer. Where the template passes the answers through, the markers give their places.
Where it rewrites one, as for tool calls and reasoning, a turn begins where the prompt for it would end.
"""

import re
from typing import TYPE_CHECKING

from shardmesh.cli.train.data.rows import BadRow, Conversation, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPEN, _CLOSE = "\U0010fffc", "\U0010fffd"  # characters for private use
_MARKER = re.compile(f"[{_OPEN}{_CLOSE}]")
_TRIAL: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _CLOSE}]

Span = tuple[int, int]
"""The start and end of a stretch of characters."""


class ChatTemplate:
    """A tokenizer's template, and what it writes around an answer."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._opening, self._ending = self._find_opening(), self._find_ending()

    @property
    def stop_token(self) -> int | None:
        """The special token that ends an answer, if there is one."""
        special = self._special.search(self._ending)
        return self._tokenizer.get_added_vocab()[special[0]] if special else None

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the spans of its counted turns, each with the token that ends it."""
        text = self._write(conversation.messages, conversation.tools)
        # Many templates trim the spaces around an answer, and then the markers must go inside those.
        if answers := self._marked_answers(conversation, text) or self._marked_answers(conversation, text, trim=True):
            if answers[-1][1] == len(text):  # The template leaves the end of the conversation to its caller.
                text += self._tokenizer.eos_token or ""
            return text, [(self._start_of_turn(text, start), self._end_of_turn(text, end)) for start, end in answers]
        return text, [self._turn_after_prompt(conversation, index, text) for index in conversation.counted]

    def _write(self, messages: list[Message], tools: list[object] | None = None, is_prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=is_prompt, tokenize=False
            )
            text.encode()
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the chat template fails on it: {str(error).rstrip('.')}") from None
        return text

    def _find_opening(self) -> str:
        """What comes between the prompt and an answer, such as an empty reasoning block. The model must write it."""
        try:
            bare, prompt = (self._write(_TRIAL[:1], is_prompt=is_prompt) for is_prompt in (False, True))
            before, marker, _ = self._write(_TRIAL).partition(_CLOSE)
        except BadRow:  # This template needs more, such as a system message.
            return ""
        opening = before[len(prompt) :] if marker and before.startswith(prompt) else ""
        # Where a template writes no prompt, this is the assistant's heading, and no part of an answer.
        return "" if prompt == bare and opening.strip() else opening

    def _find_ending(self) -> str:
        """What follows a last answer, up to its first special token. It is empty if there is no such token."""
        try:
            text = self._write(_TRIAL)
        except BadRow:
            return ""
        tail = text.partition(_CLOSE)[2]
        special = self._special.search(tail)
        return tail[: special.end()] if special else ""

    def _start_of_turn(self, text: str, start: int) -> int:
        return start - len(self._opening) if text.endswith(self._opening, 0, start) else start

    def _end_of_turn(self, text: str, end: int) -> int:
        if self._ending and text.startswith(self._ending, end):
            return end + len(self._ending)
        following = end
        while following < len(text) and text[following].isspace():
            following += 1
        special = self._special.match(text, following)
        return special.end() if special else end + 1  # with no special token, the next one ends the turn

    def _marked_answers(self, conversation: Conversation, text: str, trim: bool = False) -> list[Span] | None:
        """The counted messages' contents, or None unless they are all that those turns hold, and arrive unchanged."""
        marked = list(conversation.messages)
        for index in conversation.counted:
            message, content = marked[index], str(marked[index]["content"])
            if any(message.get(key) for key in ("tool_calls", "reasoning_content", "reasoning", "thinking")):
                return None
            answer = content.strip() if trim else content
            marked[index] = message | {"content": content.replace(answer, _OPEN + answer + _CLOSE, 1)}
        marked_text = self._write(marked, conversation.tools)
        markers = list(_MARKER.finditer(marked_text))
        if [marker[0] for marker in markers] != [_OPEN, _CLOSE] * len(conversation.counted):
            return None
        if _MARKER.sub("", marked_text) != text:
            return None
        places = [marker.start() - earlier for earlier, marker in enumerate(markers)]
        return list(zip(places[::2], places[1::2]))

    def _turn_after_prompt(self, conversation: Conversation, index: int, text: str) -> Span:
        messages, tools = conversation.messages, conversation.tools
        prompt = self._write(messages[:index], tools, is_prompt=True)
        if text.startswith(prompt):
            through = self._write(messages[: index + 1], tools).rstrip()
            end = text.find(self._ending, len(prompt)) if self._ending else -1
            if text.startswith(through) and len(through) > len(prompt) and not 0 <= end < len(through):
                return len(prompt), len(through)
            if end >= 0:
                return len(prompt), end + len(self._ending)
        raise BadRow(
            f"the chat template rewrites what comes before message {index + 1}, so that turn cannot be found. "
            'Give each answer a row of its own, with "prompt" and "completion"'
        )
