"""A machine whose names are markup."""

import json

NASTY = '"]; <b>x</b> &amp; \\N `a` *b* #35; %%{init}%% --> _c_'


def nasty_machine(folder):
    states = {NASTY: {"tools": ["go"]}, "end": {"accepting": True}}
    rows = [{"source": NASTY, "trigger": "go", "conditions": f"result.{NASTY}", "dest": "end"}]
    machine = {"name": NASTY, "initial": NASTY, "states": states, "transitions": rows}
    (path := folder / "nasty.yaml").write_text(json.dumps(machine))
    return path
