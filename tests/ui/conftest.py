import pytest

from tests.support.front_ends import AgUi, Vercel


@pytest.fixture(params=[AgUi(), Vercel()], ids=["ag_ui", "vercel"])
def wire(request):
    return request.param
