"""The records of a JSON Lines, JSON, CSV or Parquet file, one at a time, each with its place in the file.

`datasets` reads Parquet. Its JSON and CSV readers are not used: they cannot name a bad row's line, they hold a JSON
array whole, and they guess types, which turns the answer "007" into 7.
"""

import contextlib
import csv
import glob
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import xxhash

from shardmesh.cli.common import Refusal, hf_extra

MAX_ROW = 2_000_000
"""Characters in one row. A tokenizer takes about a hundred bytes of memory for each."""
TOO_LONG = f"it is longer than the limit of {MAX_ROW:,} characters. Split it into several rows"
WANTED = 'A row needs "messages", or "prompt" and "completion", or "text"'

_COLUMNS = {"messages", "prompt", "completion", "text", "tools"}
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")
_HEADER_LINES = 20

Record = tuple[str, object]
"""A place, such as "line 3", and the value there."""


@dataclass(frozen=True)
class DataFile:
    """A file that a flag names. `name` is what the user typed, and `path` is a regular file with that content."""

    flag: str
    name: str
    path: Path

    def __str__(self) -> str:
        return f"{self.flag} {self.name!r}"

    def open(self) -> TextIO:
        """Bytes that are not UTF-8 become surrogates, so that whoever meets them can tell their line."""
        return self.path.open(encoding="utf-8-sig", errors="surrogateescape")

    def head(self) -> bytes:
        with self.path.open("rb") as stream:
            return stream.read(4096)

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        with self.path.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    def refusal(self, place: str, cause: object) -> Refusal:
        return Refusal(f"{self}, {place}: {cause}.")


@contextlib.contextmanager
def data_file(flag: str, path: Path) -> Iterator[DataFile]:
    """A pipe can be read only once, so it is copied to a file that lasts as long as this block."""
    with contextlib.ExitStack() as stack:
        readable = path
        try:
            with path.open("rb") as stream:
                if path.is_file():
                    readable = path.resolve()  # /dev/stdin means something else in another process
                else:
                    readable = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
                    with readable.open("wb") as copy:
                        shutil.copyfileobj(stream, copy)
        except OSError as error:
            raise Refusal(f"cannot read {flag} {str(path)!r}: {error.strerror}.") from None
        yield DataFile(flag, str(path), readable)


def read_records(file: DataFile) -> Generator[Record, None, None]:
    head, suffix = file.head(), Path(file.name).suffix.lower()
    if head.startswith(b"PAR1"):
        yield from _parquet_records(file)
        return
    if b"\0" in head:
        raise Refusal(
            f"{file} has NUL bytes, as UTF-16, compressed and spreadsheet files do. "
            "Save it as JSON Lines, JSON or CSV in UTF-8, or as Parquet."
        )
    looks_like_json = head.decode("utf-8-sig", "replace").lstrip().startswith(("{", "["))
    with file.open() as stream:
        if suffix in (".json", ".jsonl", ".ndjson") or (looks_like_json and suffix not in (".csv", ".tsv")):
            yield from _json_records(file, stream)
        else:
            yield from _csv_records(file, stream)


def _json_records(file: DataFile, stream: TextIO) -> Iterator[Record]:
    """Values that follow each other, on lines of their own or in an array. A whole row is always in `text`."""
    decoder = json.JSONDecoder()
    text, start, line, open_arrays = "", 0, 1, 0
    while True:
        if len(text) - start <= MAX_ROW and (more := stream.read(MAX_ROW + 1)):
            text, start = text[start:] + more, 0
        if start == len(text):
            break
        if (gap := _BETWEEN_RECORDS.match(text, start)) and gap[0]:
            line += gap[0].count("\n")
            open_arrays += gap[0].count("[") - gap[0].count("]")
            start = gap.end()
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise file.refusal(f"line {line}", _describe_bad_json(error, start)) from None
        except (RecursionError, ValueError):
            raise file.refusal(f"line {line}", "its JSON is nested too deeply, or has too long a number") from None
        if end - start > MAX_ROW:
            raise file.refusal(f"line {line}", TOO_LONG)
        yield f"line {line}", value
        line += text.count("\n", start, end)
        start = end
    if open_arrays:
        raise file.refusal(f"line {line}", "its JSON brackets do not match, as in a file that was cut off")


def _describe_bad_json(error: json.JSONDecodeError, start: int) -> str:
    reached = len(error.doc) if error.msg.startswith("Unterminated") else error.pos
    if reached - start >= MAX_ROW:
        return TOO_LONG
    before = error.doc[max(start, error.pos - 30) : error.pos] or error.doc[start : start + 30]
    return f"it is not valid JSON ({error.msg.removesuffix(' at')}, near {before!r})"


def _csv_records(file: DataFile, stream: TextIO) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    lines = _bounded_lines(file, stream)
    first_lines = list(itertools.islice(lines, _HEADER_LINES))
    if not "".join(first_lines).strip():
        return
    above, delimiter, header = _find_header(file, first_lines)
    is_spaced = first_lines[above].count(f"{delimiter} ") == len(header) - 1 > 0  # as in "prompt, completion"
    body = itertools.chain(first_lines[above + 1 :], lines)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        place = f"line {above + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = TOO_LONG if "field limit" in str(error) else f"its quotes are not valid CSV ({error})"
            raise file.refusal(place, cause) from None
        if any(cell.strip() for cell in cells[len(header) :]):
            cause = f"it has {len(cells)} cells, but the header has {len(header)}. Quote a cell that has {delimiter!r}"
            raise file.refusal(place, cause)
        if any(cell.strip() for cell in cells):
            yield place, dict(zip(header, cells))


def _bounded_lines(file: DataFile, stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise file.refusal(f"line {number}", TOO_LONG)
        yield line


def _find_header(file: DataFile, lines: list[str]) -> tuple[int, str, list[str]]:
    """How many lines are above the first that names the columns of a row; its delimiter; and its names."""
    filled = [above for above, line in enumerate(lines) if line.strip(",; \t\n")]
    for above, following in itertools.zip_longest(filled, filled[1:]):
        if not (header := _as_header(lines[above])):
            continue
        delimiter, names = header
        if sum(map(bool, names)) == 1 and following and _as_header(lines[following]):
            continue  # a title, such as "Text"
        if twice := sorted(name for name in _COLUMNS if names.count(name) > 1):
            raise file.refusal(f"line {above + 1}", f'two columns are named "{twice[0]}". Rename one')
        return above, delimiter, names
    first = next(line.strip() for line in lines if line.strip())
    raise Refusal(
        f"{file} is neither JSON nor CSV with a header that names its columns: it begins {first[:60]!r}. "
        f"{WANTED}. For plain text, use --text."
    )


def _as_header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter with which a line names the columns of a row, and those names."""
    for delimiter in ",;\t":
        names = [normal_name(cell) for cell in next(csv.reader([line], delimiter=delimiter))]
        if "messages" in names or "text" in names or {"prompt", "completion"} <= set(names):
            return delimiter, names
    return None


def _parquet_records(file: DataFile) -> Iterator[Record]:
    datasets, arrow = hf_extra("datasets"), hf_extra("pyarrow")
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        table = datasets.IterableDataset.from_parquet(glob.escape(str(file.path)), batch_size=64)
        if used := [name for name in table.column_names if normal_name(name) in _COLUMNS]:
            table = table.select_columns(used)
        for number, record in enumerate(table, 1):
            yield f"row {number}", record
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise Refusal(f"{file} is not a whole Parquet file: {error}") from None


def normal_name(name: str) -> str:
    """The letter case of keys, columns and roles means nothing, and neither do spaces around them."""
    return name.strip().lower()
