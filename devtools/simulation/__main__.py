"""Play many schedules and sum them up, or replay one and print all that happened in it."""

import argparse
from multiprocessing import Pool

from devtools.simulation.batch import Batch, play_all, warm_up
from devtools.simulation.schedule import play

_SEEDS_AT_A_TIME = 500


def _replay(seed: int) -> bool:
    played = play(seed)
    print(played.setup)
    for seconds, *details in played.trace:
        print(f"{seconds:9.4f}", *details)
    print(f"Digest: {played.digest}\n{played.verdict}")
    return not played.complaints


def _simulate(seeds: range, processes: int) -> bool:
    parts = [seeds[x : x + _SEEDS_AT_A_TIME] for x in range(0, len(seeds), _SEEDS_AT_A_TIME)]
    total = Batch()
    with Pool(processes, warm_up) as pool:
        try:
            for batch in pool.imap(play_all, parts):
                total.add(batch)
                print(*batch.failures, f"{total.schedules:,} played", sep="\n", flush=True)
        except KeyboardInterrupt:
            print("Interrupted.")
    if total.schedules:
        print(total.summary())
    return total.schedules == len(seeds) and not total.failures


def main() -> int:
    parser = argparse.ArgumentParser("python -m devtools.simulation", description=__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="how many schedules")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--replay", type=int, metavar="SEED")
    given = parser.parse_args()
    if min(given.count, given.processes) < 1:
        parser.error("--count and --processes must be 1 or more")
    if given.replay is not None:
        return not _replay(given.replay)
    return not _simulate(range(given.first, given.first + given.count), given.processes)


if __name__ == "__main__":
    raise SystemExit(main())
