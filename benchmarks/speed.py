"""The workloads side by side, and the targets."""

import os
import resource
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.contenders import FRAMEWORKS, PROTOCOLS, TITLES, Contender, contenders, print_table
from benchmarks.server import instant_model
from benchmarks.workloads import PACE_MS, WORKLOADS
from devtools.programs import say

ROUNDS = int(os.environ.get("BENCH_ROUNDS", 3))
RUNNERS = os.environ.get("BENCH_RUNNERS", ",".join(TITLES)).split(",")
OF_HAND = {"live": 1 / 3, "many": 0.6}

Figures = dict[tuple[str, str, str], float]
"""By runner, workload and protocol."""


def _measure() -> Figures:
    samples = defaultdict(list)
    with instant_model() as url, contenders(RUNNERS) as runners:
        # In turns, so that a noisy minute falls on all alike. The first round only warms up.
        for number in range(ROUNDS + 1):
            say(f"Round {number} of {ROUNDS}")
            for workload in WORKLOADS if number else ("turn", "delta"):
                for runner, protocol in ((r, p) for p in PROTOCOLS for r in runners):
                    if protocol in runner.protocols:
                        figure = runner.ask("measure", protocol, url, workload)
                        samples[runner.name, workload, protocol] += [figure] * bool(number)
    figures = {key: median(values) for key, values in samples.items()}
    rows = (
        [runner.title]
        + [_cell(runner, "live", figures, lambda cost: f"{PACE_MS * 1000 / cost:.0f}")]
        + [_cell(runner, workload, figures, "{:.3g}".format) for workload in WORKLOADS]
        for runner in runners
    )
    head = [
        "Runner",
        "Live streams for each core",
        *(workload.title for workload in WORKLOADS.values()),
    ]
    print_table("CPU time (Responses / Messages / Chat)", head, rows)
    return figures


def _cell(runner: Contender, workload: str, figures: Figures, show: Callable[[float], str]) -> str:
    return " / ".join(
        show(figures[runner.name, workload, p]) if p in runner.protocols else "-" for p in PROTOCOLS
    )


def _target(title: str, ratios: list[float], bound: float) -> list[str]:
    shown = " / ".join(f"{ratio:.2f}" for ratio in ratios)
    return [title, shown, f"{bound:.2f}", "met" if max(ratios) <= bound else "**missed**"]


def _targets(figures: Figures) -> Iterator[list[str]]:
    comparisons = [
        ("ours", "live", ["floor"], "the floor", 1.5),
        *(("ours", w, ["by_hand"], "the hand-written loop", OF_HAND.get(w, 1)) for w in WORKLOADS),
        *(("ours", w, FRAMEWORKS, "the cheapest framework", 1 / 3) for w in WORKLOADS),
        ("ours_on_sqlite", "turn", ["ours"], "memory, for SQLite", 1.5),
        ("ours_on_sqlite", "many", ["ours"], "memory, for SQLite", 1.5),
    ]
    for name, workload, others, title, bound in comparisons:
        if {name, *others} <= {*RUNNERS}:
            best = (min(figures.get((x, workload, p), 1e9) for x in others) for p in PROTOCOLS)
            ratios = [figures[name, workload, p] / x for p, x in zip(PROTOCOLS, best, strict=True)]
            yield _target(f"{WORKLOADS[workload].title}, against {title}", ratios, bound)


def _start_up() -> Iterator[list[str]]:
    def seconds(*command: str | Path) -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    commands: dict[str, list[str | Path]] = {
        "import openai": [sys.executable, "-c", "import openai"],
        "import turnstate": [sys.executable, "-c", "import turnstate"],
        "turnstate --help": [Path(sys.executable).with_name("turnstate"), "--help"],
    }
    rounds = [[seconds(*command) for command in commands.values()] for _ in range(2 * ROUNDS)]
    sdk, *ours = map(median, zip(*rounds, strict=True))
    for name, taken in zip(list(commands)[1:], ours, strict=True):
        title = f"`{name}` ({taken:.2f} s), against `import openai` ({sdk:.2f} s)"
        yield _target(title, [taken / sdk], 1 / 3)


def main() -> None:
    rows = [*_targets(_measure()), *_start_up()]
    print_table("Targets", ["turnstate's", "Ratio", "At most", ""], rows)
