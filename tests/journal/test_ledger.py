"""The order of a ledger's entries, and that a fold which is carried on is the whole fold."""

import random
from dataclasses import replace

from turnstate.journal.ledger import Entry, Ledger


class Listing:
    first = ()

    def __init__(self):
        self.steps = 0

    def concerns(self, entry):
        return entry.name != "other"

    def step(self, value, entry):
        self.steps += 1
        return (*value, (entry.id, entry.status))


def entry(name, effect, status):
    return Entry(name, (name,), effect, status, 0, ("task",))


def test_a_read_that_overlaps_a_write_comes_before_it():
    write, read = entry("pay", "write", "started"), entry("look", "read", "started")
    ended = [replace(x, status="succeeded") for x in (write, read)]
    for changes in ([write, read, *ended], [read, write, *ended], [write, read, *ended[::-1]]):
        assert [x.id for x in Ledger().with_changes(changes).entries()] == ["look", "pay"]


def test_each_entry_is_folded_once():
    ledger, listing = Ledger(), Listing()
    for number in range(200):
        for status in ("started", "succeeded"):
            (ledger := ledger.with_change(entry(str(number), "write", status))).fold(listing)
    assert listing.steps == 200


def test_a_fold_that_is_carried_on_equals_one_from_the_start():
    for seed in range(200):
        chance, ledgers, listing = random.Random(seed), [Ledger()], Listing()
        for _ in range(30):
            # An earlier ledger is built on after a write to the store that lost a race.
            ledger = chance.choice(ledgers[-2:])
            name = chance.choice(["a", "b", "c", "d", "e", "other"])
            status = chance.choice(["started", "started", "succeeded", "errored", "void"])
            ledgers.append(
                ledger.with_change(entry(name, "read" if name < "c" else "write", status))
            )
            if chance.random() < 0.6:
                afresh = Ledger().with_changes(ledgers[-1].changes_since(0))
                assert ledgers[-1].fold(listing) == afresh.fold(Listing()), seed
