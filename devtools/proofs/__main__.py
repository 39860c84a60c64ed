"""Compare the prover with brute force on many seeds. With a count of 1, print the policy."""

import argparse
import math
import sys
import time
from collections import Counter

from devtools.proofs.comparison import compare

parser = argparse.ArgumentParser(prog="python -m devtools.proofs", description=__doc__)
parser.add_argument("--count", type=int, default=10_000)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--minutes", type=float, default=math.inf, help="begin no policy after that")
options = parser.parse_args()
deadline = time.monotonic() + options.minutes * 60
counts, compared, failures = Counter[str](), 0, 0
for seed in range(options.first, options.first + options.count):
    if time.monotonic() > deadline:
        break
    found = compare(seed)
    counts += found.counts
    compared += 1
    failures += bool(found.faults)
    if found.faults or options.count == 1:
        print(f"Seed {seed}:", *found.faults, found.text, sep="\n", flush=True)
print(*(f"{count:9,} {what}" for what, count in sorted(counts.items())), sep="\n")
print(f"{failures} of {compared:,} policies had a wrong verdict.")
sys.exit(bool(failures))
