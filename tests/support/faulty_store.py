"""A store that fails at a chosen write."""

from turnstate import StoreError
from turnstate.store.locate import open_store
from turnstate.store.sql import SqlStore


class FaultyStore(SqlStore):
    """`fails_at(records)` picks the write. With `lands`, it is stored and then reported lost."""

    def __init__(self, source, fails_at, *, lands=False):
        super().__init__(open_store(source)._make_database)
        self.fails_at, self.lands = fails_at, lands

    async def append(self, lease, sequence, records, posting=None):
        fails = self.fails_at and self.fails_at(records)
        if self.lands or not fails:
            await super().append(lease, sequence, records, posting)
        if fails:
            self.fails_at = None
            raise StoreError("The store is away.")


def entering(state):
    return lambda records: any(getattr(record, "dest", None) == state for record in records)
