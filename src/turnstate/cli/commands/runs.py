"""`turnstate runs`."""

from turnstate.cli import options as o
from turnstate.cli.home import existing_runs
from turnstate.cli.inputs import labels_in
from turnstate.cli.listing import as_minute, print_page, require_known_states


def runs(
    states: o.States = None,
    agent: o.OfAgent = None,
    labels: o.Labels = None,
    conversation: o.Conversation = None,
    limit: o.Limit = 20,
    before: o.Before = None,
    store: o.Store = None,
    as_json: o.AsJson = False,
) -> int:
    require_known_states(stored := existing_runs(store), states or ())
    found = stored.find_sync(
        states or (),
        agent=agent,
        labels=labels_in(labels),
        conversation=conversation,
        limit=limit + 1 if limit else None,
        before=before,
    )
    print_page(
        found,
        {
            "RUN": lambda run: run.run_id,
            "STATE": lambda run: (
                run.state + " (interrupted)" * (run.is_interrupted and run.state != "queued")
            ),
            "STARTED": lambda run: as_minute(run.started_at),
            "MODEL": lambda run: run.model,
            "AGENT": lambda run: run.agent,
        },
        limit=limit,
        noun="runs",
        as_json=as_json,
    )
    return 0
