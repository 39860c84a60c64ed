"""The `scripted_model` fixture."""

from collections.abc import Iterator

import pytest

from turnstate.testing import PROTOCOLS, ScriptedModel


@pytest.fixture(params=PROTOCOLS)
def scripted_model(request: pytest.FixtureRequest) -> Iterator[ScriptedModel]:
    """Give a model on each protocol in turn. The test fails if it is sent an invalid history."""
    with ScriptedModel(request.param) as model:
        yield model
    assert not model.rejections
