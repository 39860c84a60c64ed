"""Read and check `groups` and `overview`, which say how diagrams sum a machine up."""

from collections.abc import Iterable, Mapping, Sequence

from turnstate.machine.business import Fields
from turnstate.machine.document import Value, suggest
from turnstate.machine.spec import MAIN_GROUP, Caption, Outline, Row, StateGroup, StateSpec

GROUP_KEYS = ("doc", "states")
CAPTION_KEYS = ("source", "dest", "label")


def read_outline(
    files: Sequence[Fields], states: Mapping[str, StateSpec], rows: Iterable[Row] | None
) -> Outline:
    """Read a file and those that it extends. An abstract one has no `rows` to check against."""
    groups = _groups(files, states)
    boxes = {name: name for name in states}
    boxes |= {name: group.name for group in groups.values() for name in group.states}
    arrows = {(boxes.get(x.source), boxes.get(x.dest)) for x in rows or () if x.dest}
    arrows |= {(None, dest) for _, dest in arrows}

    captions: dict[tuple[str | None, str], Caption] = {}
    selective = [file for file in reversed(files) if "overview" in file]
    for file in selective:
        own: dict[tuple[str | None, str], Caption] = {}
        for value in file["overview"].items("'overview'"):
            fields = value.fields("an arrow", CAPTION_KEYS, required=["dest", "label"])
            source = fields["source"].text("'source'") if "source" in fields else None
            dest = fields["dest"].text("'dest'")
            if (source, dest) in own:
                raise value.place.error("this arrow is in 'overview' twice. Keep one.")
            own[source, dest] = Caption(source, dest, fields["label"].sentence("'label'"))
            # A parent's arrow may be gone, or its end grouped, by the wish of a later file.
            if file is files[0]:
                _check_ends(value, own[source, dest], boxes, groups)
                if rows is not None and (source, dest) not in arrows:
                    raise value.place.error(
                        f"no row leads from {repr(source) if source else 'any state'} to "
                        f"{dest!r}. Remove this arrow, or add the row."
                    )
        captions |= own
    names = frozenset(file["name"].file for file in selective)
    return Outline(tuple(groups.values()), tuple(captions.values()), names)


def _groups(files: Sequence[Fields], states: Mapping[str, StateSpec]) -> dict[str, StateGroup]:
    groups: dict[str, StateGroup] = {}
    homes: dict[str, str] = {}
    for file in (file for file in reversed(files) if "groups" in file):
        for name, value in file["groups"].fields("'groups'").items():
            what = f"the group {name!r}"
            if name == MAIN_GROUP:
                raise value.place.error(f"{name!r} stands for the states in no group. Rename it.")
            if file is files[0] and name in states and name not in groups:
                raise value.place.error(f"{name!r} is a state's name too. Rename the group.")
            if value.is_list:
                raise value.place.error(f"{what} must be a mapping. Write it as {{states: [...]}}.")
            fields = value.fields(what, GROUP_KEYS, required=["states"])
            listed = fields["states"]
            if listed.is_null or not (members := listed.words("'states'")):
                raise listed.place.error(f"{what} has no state. Name at least one.")
            for member in members:
                if member not in states:
                    raise listed.place.error(f"unknown state {member!r}. {suggest(member, states)}")
                if member in homes:
                    raise listed.place.error(
                        f"{member!r} is in the group {homes[member]!r} already. Remove it here."
                    )
                homes[member] = name
            before = groups.get(name, StateGroup(name, "", []))
            doc = fields["doc"].sentence("'doc'") if "doc" in fields else before.doc
            groups[name] = StateGroup(name, doc, [*before.states, *members])
    return groups


def _check_ends(
    value: Value, caption: Caption, boxes: Mapping[str, str], groups: Mapping[str, StateGroup]
) -> None:
    for end in (caption.source, caption.dest):
        if end is None or end in groups:
            continue
        if end not in boxes:
            hint = suggest(end, {*boxes.values()})
            raise value.place.error(f"unknown state or group {end!r}. {hint}")
        if boxes[end] != end:
            raise value.place.error(
                f"the overview draws {end!r} inside the group {boxes[end]!r}. Name that group."
            )
    if caption.source == caption.dest and caption.dest in groups:
        raise value.place.error("the overview draws no arrow inside a group. Remove this one.")
