"""The same, with a journal on disk."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.runners import ours

PACKAGE = ours.PACKAGE
_FOLDER = tempfile.TemporaryDirectory()
_STORE = Path(_FOLDER.name) / "runs.db"

make = partial(ours.make, store=_STORE)
make_live = partial(ours.make_live, store=_STORE)
