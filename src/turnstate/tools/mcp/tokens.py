"""The secrets of a server whose access tokens are issued while it is in use."""

from collections import deque
from typing import Any

from turnstate.support.credentials import Secrets, in_fields

# Older ones have long expired, and each one that is kept costs a pass over every result.
_TOKENS_KEPT = 32


class SecretsAndTokens(Secrets):
    """Hides the secrets that it was given, and the tokens that it has been told of since."""

    def __init__(self, given: Secrets) -> None:
        super().__init__(given.certain, given.possible)
        self._given = self._all = given
        self._sent = deque[str](maxlen=_TOKENS_KEPT)

    def note(self, authorization: str | None) -> None:
        """Take in the `Authorization` header of a request."""
        if authorization and authorization not in self._sent:
            self._sent.append(authorization)
            self._all = self._given | in_fields(list(self._sent), "authorization")

    def hide(self, text: str) -> str:
        return self._all.hide(text)

    def hide_in_data(self, data: Any) -> Any:
        return self._all.hide_in_data(data)
