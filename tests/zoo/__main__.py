"""Every causal language model of transformers, shrunk and sharded, against one process: `python -m tests.zoo`.

Each cell is right, refused (shardmesh said so clearly, on every rank), WRONG or crashed. A dash means that one process
cannot do it either. Results are kept, so a run that was stopped goes on where it was, until the code changes.

On the emulated GPU: `python -m tests.emulated_cuda python -m tests.zoo --device cuda`.
"""

import argparse
import collections
import fnmatch
import gc
import hashlib
import json
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

import shardmesh as sm
from tests.zoo.columns import COLUMNS, Cell, Verdict, describe, judge, reference_for
from tests.zoo.shrinking import NAMES, build

# The column that says whether a model runs in one process.
PLAIN = "one process"


class Results:
    """The cells by (model, column), in a file with a line for each. A later line replaces an earlier one."""

    def __init__(self, path):
        self.path = path
        rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        self.cells = {(model, column): Cell(Verdict(verdict), detail) for model, column, verdict, detail in rows}

    def add(self, model, column, cell):
        self.cells[model, column] = cell
        with self.path.open("a") as file:
            print(json.dumps([model, column, *cell]), file=file)


def default_path(options):
    """A name that changes with all that a result depends on."""
    digest = hashlib.sha256(f"{torch.__version__} {transformers.__version__} {options.device} {options.set}".encode())
    for folder in (Path(sm.__file__).parent, Path(__file__).parent):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return Path(tempfile.gettempdir(), f"shardmesh-zoo-{digest.hexdigest()[:12]}.jsonl")


def run_model(name, columns, options, results):
    try:
        model = build(name, **dict(options.set)).to(options.device)
    except Exception as error:
        return results.add(name, PLAIN, Cell(Verdict.NO_REFERENCE, describe(error)))
    with reference_for(model) as reference:
        try:
            reference.step(0)
        except Exception as error:
            return results.add(name, PLAIN, Cell(Verdict.NO_REFERENCE, str(error)))
        results.add(name, PLAIN, Cell(Verdict.RIGHT))
        for column in columns:
            results.add(name, column, judge(reference, COLUMNS[column]))


def report(names, columns, cells):
    """Prints the cells that are not right, and the totals. Returns whether none is wrong or crashed."""
    running = [name for name in names if cells[name, PLAIN].verdict is Verdict.RIGHT]
    print(f"\n{len(names) - len(running)} models do not run in one process:")
    for name in sorted(set(names) - set(running)):
        print(f"  {name}: {cells[name, PLAIN].detail}")
    print(f"\n{len(running)} models run. Not right:")
    totals = collections.Counter()
    for name in running:
        for column in columns:
            verdict, detail = cells[name, column]
            totals[column, verdict] += 1
            if verdict is not Verdict.RIGHT:
                print(f"  {name} {column} {verdict}: {detail}")
    print("\n" + _row("", Verdict))
    for column in columns:
        print(_row(column, [totals[column, verdict] for verdict in Verdict]))
    return not any(verdict in (Verdict.WRONG, Verdict.CRASHED) for _, verdict in totals)


def _row(title, cells):
    return f"{title:28}" + "".join(f"{cell:>10}" for cell in cells)


def _setting(text):
    key, _, value = text.partition("=")
    return key, json.loads(value) if value.isdigit() or value in ("true", "false") else value


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
    parser.add_argument("models", nargs="*", default=["*"], help="model types or globs, such as llama or 'qwen*'")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--part", default="1/1", help="run every Nth model, as in 2/4")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--set", type=_setting, action="append", default=[], help="KEY=VALUE for every config")
    parser.add_argument("--results", type=Path, help="the file of results, to keep them across changes of the code")
    parser.add_argument("--retry", action="store_true", help="run again the cells that were not right")
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.models if not fnmatch.filter(NAMES, pattern)]:
        parser.error(f"no causal language model is called {', '.join(unknown)}")
    part, parts = map(int, options.part.split("/"))
    names = [name for name in NAMES if any(fnmatch.fnmatch(name, pattern) for pattern in options.models)]
    return names[part - 1 :: parts], options


def main():
    names, options = parse()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    results = Results(options.results or default_path(options))
    cells = results.cells

    def is_known(name, column):
        return (name, column) in cells and (cells[name, column].verdict is Verdict.RIGHT or not options.retry)

    print(f"Results are kept in {results.path}\n{_row('', options.columns)}")
    for name in names:
        missing = [column for column in options.columns if not is_known(name, column)]
        if not is_known(name, PLAIN) or (missing and cells[name, PLAIN].verdict is Verdict.RIGHT):
            run_model(name, missing, options, results)
            gc.collect()
            gc.freeze()  # Or every full collection would walk all the modules that have been imported.
        if cells[name, PLAIN].verdict is Verdict.RIGHT:
            print(_row(name, [cells[name, column].verdict for column in options.columns]), flush=True)
    sys.exit(not report(names, options.columns, cells))


if __name__ == "__main__":
    main()
