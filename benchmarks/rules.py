"""The CPU time of the airline's rules, on tau-bench's conversations (Sierra, MIT licence)."""

import json
import os
import re
import time
from pathlib import Path
from statistics import median

from benchmarks.contenders import print_table
from turnstate.auditing.audit import Auditor
from turnstate.auditing.logs import ERRORS, conversations_in_file
from turnstate.run.machines import policy_for

_ROOT = Path(__file__).parents[1]
_DATA = Path(os.environ.get("TURNSTATE_AIRLINE") or _ROOT.parent / "shared" / "airline")
_ROUNDS = 5


def main() -> None:
    if not (path := _DATA / "conversations.jsonl").exists():
        print("\nThe rules are not measured: set TURNSTATE_AIRLINE to the conversations' folder.")
        return
    writes = sum(len(json.loads(line)["writes"]) for line in path.read_bytes().splitlines())
    conversations = list(conversations_in_file(path, re.compile(ERRORS), {}, None))
    policy, times = policy_for(_ROOT / "examples" / "airline" / "policy.yaml", ()), []
    for _ in range(_ROUNDS):
        auditor, start = Auditor(policy), time.process_time()
        for conversation in conversations:
            auditor.read(conversation)
        times.append((time.process_time() - start) * 1000 / writes)
    rows = [[f"CPU ms for each of {writes} writes", f"{median(times):.2f}", "3"]]
    print_table("Rules", ["Measure", "Figure", "At most"], rows)
