"""`turnstate conversations`."""

from turnstate.cli import options as o
from turnstate.cli.home import existing_conversations, existing_runs
from turnstate.cli.inputs import labels_in
from turnstate.cli.listing import as_minute, as_pairs, print_page, require_known_states


def conversations(
    states: o.States = None,
    agent: o.OfAgent = None,
    labels: o.Labels = None,
    limit: o.Limit = 20,
    before: o.Before = None,
    store: o.Store = None,
    as_json: o.AsJson = False,
) -> int:
    require_known_states(existing_runs(store), states or ())
    found = existing_conversations(store).find_sync(
        states or (),
        agent=agent,
        labels=labels_in(labels),
        limit=limit + 1 if limit else None,
        before=before,
    )
    print_page(
        found,
        {
            "CONVERSATION": lambda chat: chat.id,
            "STATE": lambda chat: chat.state,
            "UPDATED": lambda chat: as_minute(chat.updated_at),
            "AGENT": lambda chat: chat.agent,
            "LABELS": lambda chat: as_pairs(chat.labels),
        },
        limit=limit,
        noun="conversations",
        as_json=as_json,
    )
    return 0
