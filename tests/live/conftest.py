from contextlib import ExitStack

import pytest

from devtools.local_model import DownloadError, local_ollama


@pytest.fixture(scope="session")
def real_ollama():
    with ExitStack() as stack:
        try:
            server = stack.enter_context(local_ollama())
        except DownloadError as error:
            pytest.skip(f"NOT TESTED AGAINST A REAL MODEL. {error}")
        yield server
