"""The options that make an agent, and how a later command finds them again.

A journal may be shared or sent around, so it never names code to load or a server to trust. It
holds a digest, which can only pick among the options that this user has given before.
The digest is the *launch id*. It is stored as the run's `label`, which is none of its `labels`.
"""

import functools
import hashlib
import inspect
import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self, get_origin

from turnstate.agent import Agent
from turnstate.cli import inputs
from turnstate.cli import options as o
from turnstate.cli.stores import home
from turnstate.errors import UsageError
from turnstate.model import Model
from turnstate.outcome.outcome import Outcome
from turnstate.tools.mcp.config import mcp_servers
from turnstate.transport.endpoint import url_variable


@dataclass(frozen=True)
class LaunchOptions:
    """The agent's options, which `takes_launch_options` gives to a command."""

    model: o.Model = None
    base_url: o.BaseUrl = None
    api_key_env: o.ApiKeyEnv = None
    tools: o.Tools = None
    mcp: o.Mcp = None
    instructions: o.Instructions = None
    agent: o.AgentName = None
    deps: o.Deps = None
    task: o.Task = None
    text_calls: o.TextCalls = False
    fallback: o.Fallback = None
    key_server: str | None = None
    """Once remembered: a digest of where the key in `api_key_env` went."""

    def with_absolute_paths(self) -> Self:
        return replace(
            self,
            tools=_absolute_paths(self.tools),
            mcp=_absolute_paths(self.mcp),
            task=_absolute_paths(self.task),
            agent=_absolute_reference(self.agent),
            deps=_absolute_reference(self.deps),
        )

    @classmethod
    def of_run(cls, outcome: Outcome[Any]) -> Self | None:
        """Load the options that started a run, if the user's folder has them."""
        launch_id = outcome.label or ""
        path = home() / "launches" / f"{launch_id}.json"
        if not (re.fullmatch(r"[0-9a-f]{32}", launch_id) and path.is_file()):
            return None
        return cls(**json.loads(path.read_bytes())).with_absolute_paths()

    def remember(self) -> str | None:
        """Save the options in the user's folder, and return their id, or None if not saved."""
        if re.search("[@?]", self.base_url or ""):
            return None  # It may hold a password.
        kept = replace(self, key_server=self._server() if self.api_key_env else None)
        text = json.dumps({key: value for key, value in asdict(kept).items() if value}, default=str)
        launch_id, folder = hashlib.sha256(text.encode()).hexdigest()[:32], home() / "launches"
        try:
            home().mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
                file.write(text)
            Path(file.name).replace(folder / f"{launch_id}.json")
        except OSError:
            return None  # The run does not need it, and `resume` will ask for the options.
        return launch_id

    def over(self, earlier: Self) -> Self:
        """Lay these options over earlier ones. A key for one server does not go to another."""
        if earlier.agent and self.model:
            return self
        if self.model not in (None, earlier.model) and earlier.base_url and not self.base_url:
            if self._url_variable() != earlier._url_variable():
                earlier = replace(earlier, base_url=None, api_key_env=None)
            elif self.api_key_env not in (None, earlier.api_key_env):
                raise UsageError(
                    "The earlier run had a --base-url. With another --model and another key, pass "
                    "--base-url too, to say which server the key is for."
                )
        merged = replace(earlier, **{key: value for key, value in asdict(self).items() if value})
        if earlier.api_key_env and not self.api_key_env:
            key_server = earlier.key_server or earlier._server()
            if merged._server() != key_server:
                return replace(merged, api_key_env=None)
        return merged

    def _url_variable(self) -> str:
        """Name the variable for the base URL. Protocols that share it take the same URL."""
        return url_variable(Model(self.model or "").protocol)

    def _server(self) -> str:
        """Hash the server's address, since one from the environment may hold a password."""
        variable = self._url_variable()
        address = self.base_url or f"{variable}={os.environ.get(variable, '')}"
        return hashlib.sha256(address.encode(errors="replace")).hexdigest()

    def with_default_model(self) -> Self:
        if self.agent or self.model:
            return self
        if not (model := os.environ.get("TURNSTATE_MODEL")):
            raise UsageError("Name a model, as in --model ollama:qwen3:8b, or pass --agent.")
        return replace(self, model=model)

    def load_deps(self) -> Any:
        return inputs.object_in(self.deps, "--deps") if self.deps else None

    def build(self) -> Agent[Any]:
        if self.agent:
            if self != LaunchOptions(agent=self.agent, deps=self.deps):
                raise UsageError("--agent brings its own model, tools, instructions and task.")
            if not isinstance(agent := inputs.object_in(self.agent, "--agent"), Agent):
                raise UsageError(f"{self.agent} is not an Agent.")
            return agent
        if self.api_key_env and not os.environ.get(self.api_key_env):
            # The name is left out in case the key itself was given.
            raise UsageError("The variable that --api-key-env names is not set. Export it first.")
        return Agent(
            self.model or "",
            instructions=self.instructions or "",
            tools=[
                *(tool for path in self.tools or () for tool in inputs.tools_in(path)),
                *(server for path in self.mcp or () for server in mcp_servers(path)),
            ],
            task=self.task,
            text_calls=self.text_calls,
            fallback=self.fallback or [],
            base_url=self.base_url,
            api_key=os.environ[self.api_key_env] if self.api_key_env else None,
        )


def takes_launch_options(command: Callable[..., int]) -> Callable[..., int]:
    """Show Typer the fields of `LaunchOptions` in place of a command's keyword `launch`."""
    fields = inspect.signature(LaunchOptions).parameters.values()
    options = [x for x in fields if get_origin(x.annotation) is Annotated]
    parameters = []
    for own in inspect.signature(command).parameters.values():
        parameters += [x.replace(kind=own.kind) for x in options] if own.name == "launch" else [own]

    @functools.wraps(command)
    def with_launch(**given: Any) -> int:
        launch = LaunchOptions(**{option.name: given.pop(option.name) for option in options})
        return command(launch=launch.with_absolute_paths(), **given)

    with_launch.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return with_launch


def _absolute_paths(paths: list[Path] | None) -> list[Path] | None:
    return [Path(path).absolute() for path in paths] if paths else None


def _absolute_reference(reference: str | None) -> str | None:
    path, _, name = (reference or "").rpartition(":")
    return f"{Path(path).absolute()}:{name}" if path else reference
