"""Take images and PDFs from a request's own bytes. No address is ever fetched."""

import base64

from starlette.exceptions import HTTPException

from turnstate.errors import UsageError
from turnstate.protocols.media import Media, image_type

_LONGEST_NAME = 255
NOT_INLINE = "A file must be in the message itself, in base64. No address is fetched."


def from_data_url(url: object, name: object) -> Media:
    head, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise HTTPException(400, NOT_INLINE)
    return from_base64(data, name)


def from_base64(data: object, name: object) -> Media:
    """Return the file with the type that its content has, whatever the page calls it."""
    if not isinstance(data, str):
        raise HTTPException(400, NOT_INLINE)
    try:
        content = base64.b64decode(data, validate=True)
    except ValueError:
        raise HTTPException(400, "A file's content is not base64.") from None
    kind = "application/pdf" if content.startswith(b"%PDF-") else image_type(data)
    if kind is None:
        raise HTTPException(400, "A file must be a PNG, JPEG, GIF or WebP image, or a PDF.")
    try:
        return Media(kind, data, _tidied(name))
    except UsageError as error:
        raise HTTPException(413, str(error)) from None


def _tidied(name: object) -> str:
    if not isinstance(name, str):
        return ""
    return "".join(x if x.isprintable() else " " for x in name[:_LONGEST_NAME])
