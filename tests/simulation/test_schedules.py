"""A quick batch of the simulation, and that a seed stands for one schedule."""

import os
import subprocess
import sys

from devtools.simulation.batch import play_all
from devtools.simulation.choices import PROCESS_FAULTS
from devtools.simulation.schedule import play
from tests.support.paths import ROOT


def test_a_quick_batch_keeps_every_promise():
    batch = play_all(range(200))
    assert not batch.failures, "\n".join(batch.failures)
    wanted = {
        *(f"fault: {kind}" for kind in PROCESS_FAULTS),
        *(f"request: {name}" for name in ("desk", "spare", "clerk", "billing", "summary")),
        *(f"person: {word}" for word in ("approve", "edit", "deny", "settle")),
        *("store: memory", "store: sqlite", "model: cut", "deliver", "send", "cancel", "deleted"),
        *("branch", "retry", "replace", "person: settle a doubt", "found applied, with no result"),
        *("tool trouble: errs after", "server write: without a result"),
        *("tool: book", "answer: yes", "answer: no yes", "price rises", "quote trouble: fails"),
        *(f"role: {name}" for name in ("user", "supervisor", "manager")),
    }
    assert not wanted - batch.exercised.keys()


def test_a_seed_gives_the_same_trace_in_any_process_and_after_any_other_seed():
    seeds = range(1000, 1025)
    code = (
        "from devtools.simulation.schedule import play\n"
        f"print(*(play(seed).digest for seed in reversed({seeds})))"
    )
    # It must differ from this process's, which is random unless someone has set it.
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    digests = [play(seed).digest for seed in seeds]
    assert printed.decode().split() == digests[::-1]
    assert len(set(digests)) == len(seeds)
