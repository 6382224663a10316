"""How much of PyTorch's operator database DTensor gets right. This is `make opdb`, for the figures in the docs."""

import runpy

from benchmarks.harness import setting

if __name__ == "__main__":
    print(setting(), flush=True)
    runpy.run_module("tests.tensor.opdb", run_name="__main__")
