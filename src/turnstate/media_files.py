"""Media from disk."""

import mimetypes
import os
from pathlib import Path

from turnstate.errors import UsageError
from turnstate.protocols.media import MAX_BYTES, Media


def read_media(path: str | os.PathLike[str]) -> Media:
    """Read an image or a PDF. Its type is taken from the file's name."""
    file = Path(path)
    type = "image/webp" if file.suffix.lower() == ".webp" else mimetypes.guess_type(file)[0]
    try:
        with file.open("rb") as content:
            return Media.from_bytes(content.read(MAX_BYTES + 8), type or "", file.name)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
