"""Check the private names of other packages, where they offer no public way.

Setting or overriding a name that is gone raises nothing, and would turn a protection off in
silence. pyproject.toml holds these packages to the releases that were tested.
"""

from importlib.metadata import version

from turnstate.errors import UsageError


def require_parts(package: str, owner: object, *names: str) -> None:
    """Raise unless `owner`, an object from `package`, has every attribute in `names`."""
    for name in names:
        if not hasattr(owner, name):
            raise unsupported(package, f"{type(owner).__name__}.{name}")


def unsupported(package: str, missing: str) -> UsageError:
    return UsageError(
        f"turnstate cannot work with {package} {version(package)}, which lacks {missing}. "
        "Install turnstate again, to get a release that it was tested with."
    )
