"""Print the tables of docs/benchmarks.md: all parts, or those that are named."""

import importlib
import resource
import sys

PARTS = (
    "speed",
    "pages",
    "faults",
    "growth",
    "conversations",
    "workers",
    "waiting",
    "serving",
    "rules",
    "ledger",
    "commands",
    "console",
    "temporal",
)

if not {*sys.argv[1:]} <= {*PARTS}:
    sys.exit(f"python -m benchmarks [{'|'.join(PARTS)} ...]")
# 2,000 runs at once are 2,000 sockets.
_, most = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000) if most > 0 else 10_000, most))
for part in sys.argv[1:] or PARTS:
    importlib.import_module(f"benchmarks.{part}").main()
