"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RunId = Annotated[str, Argument(metavar="RUN", help="A run's id, as `runs` lists it.")]
Store = Annotated[
    str | None,
    Option(
        envvar="TURNSTATE_STORE",
        metavar="PATH|URL",
        help="A SQLite file or a postgresql:// URL. "
        "By default, turnstate/runs.db in your data folder.",
    ),
]
Conversation = Annotated[str | None, Option(help="A conversation's id.", metavar="ID")]
Labels = Annotated[
    list[str] | None, Option("--label", help="A label, such as user=u-19.", metavar="NAME=VALUE")
]
States = Annotated[
    list[str] | None, Option("--state", help="Only those in this state.", metavar="STATE")
]
OfAgent = Annotated[str | None, Option(help="Only this agent's.", metavar="NAME")]
Limit = Annotated[int, Option(min=0, help="How many; 0 for all.")]
Before = Annotated[str | None, Option(help="The page after this cursor.", metavar="CURSOR")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

Model = Annotated[str | None, Option(help="As in ollama:qwen3:8b.", metavar="PROTOCOL:NAME")]
BaseUrl = Annotated[str | None, Option(help="As that protocol's SDK takes it.", metavar="URL")]
ApiKeyEnv = Annotated[str | None, Option(help="The variable that holds the key.", metavar="NAME")]
Tools = Annotated[list[Path] | None, Option(help="A Python file of tools.", metavar="FILE.py")]
Mcp = Annotated[list[Path] | None, Option(help="An mcpServers file.", metavar="FILE.json")]
Instructions = Annotated[str | None, Option(help="The system prompt.", metavar="TEXT")]
AgentName = Annotated[
    str | None,
    Option(help="Your own Agent, in place of the options above.", metavar="FILE.py:NAME"),
]
TextCalls = Annotated[
    bool, Option("--text-calls", help="Take calls that the server leaves as text.")
]
Fallback = Annotated[
    list[str] | None, Option(help="A model that takes over in an outage.", metavar="PROTOCOL:NAME")
]
Task = Annotated[list[Path] | None, Option(help="A task machine or rules.", metavar="FILE.yaml")]
Given = Annotated[str | None, Option(help="Data for the rules, as an object.", metavar="JSON")]
By = Annotated[str | None, Option(help="Who decides, for the record.", metavar="NAME")]
Deps = Annotated[str | None, Option(help="What tools get as ctx.deps.", metavar="FILE.py:NAME")]

Machine = Annotated[Path | None, Option(help="Your own protocol machine.", metavar="FILE.yaml")]
Guards = Annotated[Path | None, Option(help="A Python file of your guards.", metavar="FILE.py")]
Output = Annotated[Path | None, Option("--output", "-o", help="Write here.", metavar="FILE")]
