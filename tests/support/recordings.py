"""Real providers' traffic, read in place. It is no part of this repository."""

import json
import os
from pathlib import Path

import pytest

from tests.support.paths import ROOT

FOLDER = Path(os.environ.get("TURNSTATE_RECORDINGS") or ROOT.parent / "shared" / "recordings")


def each_recording():
    paths = sorted(FOLDER.glob("*/*.json"))
    absent = pytest.mark.skip(reason=f"no recordings in {FOLDER}; set TURNSTATE_RECORDINGS")
    cases = [pytest.param(path, id=f"{path.parent.name}/{path.stem}") for path in paths]
    return pytest.mark.parametrize("path", cases or [pytest.param(None, marks=absent)])


def load(path):
    recording = json.loads(path.read_bytes())
    return recording["protocol"], recording["exchanges"]
