"""Runs the benchmarks behind every figure in the docs, keeps their output in build/bench, and draws the chart."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import setting

ROOT = Path(__file__).parents[1]
RUNS = {
    "training": "training --rounds 15",
    "training-smollm2": "training --model smollm2 --rounds 5 --warmup 1 --contenders compute ddp fsdp2 fsdp2-keep "
    "shardmesh shardmesh-same-kernels",
    "training-1024": "training --tokens 1024 --rounds 7 --warmup 1 --contenders compute ddp fsdp2-keep shardmesh "
    "shardmesh-same-kernels",
    "training-memory": "training --model smollm2 --memory --contenders fsdp2 shardmesh gloo",
    "fine-tuning": "fine_tuning",
    "fine-tuning-smollm2": "fine_tuning --model smollm2",
    "fine-tuning-learning": "fine_tuning --learn",
    "large-file": "large_file --megabytes 100",
    "trainer": "trainer",
    "tensor-parallel": "tensor_parallel",
    "experts": "experts",
    "dtensor": "dtensor",
    "collectives": "collectives",
    "hosts": "hosts",
    "control": "control",
    "torch-backend": "torch_backend",
    "checkpoints": "checkpoints --rounds 3",
    "checkpoints-commands": "checkpoints --commands --rounds 2",
    "checkpoints-memory": "checkpoints --memory --ranks 4",
    "quantised": "quantised",
    "planning": "planning",
    "wide": "wide",
    "growth": "growth",
    "operators": "operators",
}


def draw(headlines: list[tuple[str, str]], path: Path) -> None:
    names, ratios = [name for name, _ in headlines], [float(ratio) for _, ratio in headlines]
    figure = Figure((8, 1.2 + 0.32 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(names, ratios, color="#3b6fb6"), fmt="{:.1f}×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("times as fast as the peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(setting(), fontsize="small", color="gray")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=RUNS, default=list(RUNS), help="the chart keeps earlier results")
    (folder := ROOT / "build/bench").mkdir(parents=True, exist_ok=True)
    failed = []
    for name in parser.parse_args().only:
        command = [sys.executable, "-m", *f"benchmarks.{RUNS[name]}".split()]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        print(f"{done.stdout}\n({name} took {time.perf_counter() - start:.0f} s)", flush=True)
        (folder / f"{name}.md").write_text(done.stdout)
        failed += [name] * bool(done.returncode)
    output = "".join(path.read_text() for name in RUNS if (path := folder / f"{name}.md").exists())
    if headlines := re.findall(r"^Headline: (.*): ([\d.]+)×$", output, re.MULTILINE):
        draw(headlines, ROOT / "docs/speed.png")
    sys.exit(f"These benchmarks failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
