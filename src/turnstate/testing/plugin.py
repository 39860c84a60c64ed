"""The `scripted_model` fixture."""

from collections.abc import Iterator

import pytest

from turnstate.testing import PROTOCOLS, ScriptedModel


@pytest.fixture(params=PROTOCOLS)
def scripted_model(request: pytest.FixtureRequest) -> Iterator[ScriptedModel]:
    """A model on each protocol in turn. The test fails if it was sent an invalid history."""
    with ScriptedModel(request.param) as model:
        yield model
    assert not model.rejections
