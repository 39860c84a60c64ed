import json

import pytest

from tests.support.command_line import invoke


@pytest.fixture
def write(tmp_path):
    def write(text, name="shop"):
        (path := tmp_path / f"{name}.yaml").write_text(f"name: shop\n{text}")
        return str(path)

    return write


@pytest.fixture
def verdicts():
    """Check files, and return the verdicts by what they say."""

    def verdicts(*arguments):
        report = json.loads(invoke("check", *arguments, "--json", "--seconds", "20").stdout)
        assert report["errors"] == []
        return {x["says"]: x["verdict"] for x in report["verdicts"]}

    return verdicts
