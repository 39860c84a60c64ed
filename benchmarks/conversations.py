"""One long conversation in a SQLite file, on Responses."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.contenders import contenders, print_table
from benchmarks.server import instant_model
from benchmarks.workloads import MESSAGE, MESSAGE_TEXT

_RUNNERS = [("ours", 200), ("ours", 2000), ("openai_agents", 200), ("langchain", 200)]
_SAID = len(MESSAGE_TEXT) + MESSAGE.result_size + len(MESSAGE.answer)
_LAST, _COLD_STARTS = 11, 3


def _bytes_on_disk(path: Path) -> int:
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return path.stat().st_size


def _measure(name: str, url: str, count: int) -> tuple[str, float, float, float]:
    with tempfile.TemporaryDirectory() as folder:
        path, cold = Path(folder) / "chat.db", []
        with contenders([name]) as (runner,):
            warm = median(runner.ask("chat", url, str(path), str(count))[-_LAST:])
        disk = _bytes_on_disk(path) / (count * _SAID)
        for _ in range(_COLD_STARTS):
            with contenders([name]) as (runner,):
                # Imports that wait for the first request are not the conversation's cost.
                runner.ask("chat", url, str(path.with_name("other.db")), "1")
                cold += runner.ask("chat", url, str(path), "1")
    return f"{runner.title}, {count:,} messages", disk, warm, median(cold)


def main() -> None:
    with instant_model() as url:
        ours, long, *peers = [_measure(name, url, count) for name, count in _RUNNERS]
    print_table(
        "Conversations",
        ["Runner", "Disk, over the bytes said", "CPU ms for a message", "From a cold process"],
        (
            [title, f"{disk:.2f}", f"{warm:.1f}", f"{cold:.0f}"]
            for title, disk, warm, cold in [ours, long, *peers]
        ),
    )
    cheaper = min(peers, key=lambda figures: figures[2])
    targets = [
        ("Disk, at 200 messages", ours[1], 4),
        ("Disk, at 2,000 messages", long[1], 4),
        ("CPU, against the cheaper peer", ours[2] / cheaper[2], 1 / 8),
        ("CPU from a cold process, against that peer", ours[3] / cheaper[3], 1),
    ]
    print_table(
        "Targets",
        ["turnstate's", "Ratio", "At most", ""],
        (
            [title, f"{ratio:.2f}", f"{most:.3g}", "met" if ratio <= most else "**missed**"]
            for title, ratio, most in targets
        ),
    )
