"""The options that make an agent, and how a later command finds them again.

A journal may be shared or sent around, so it never names code to load or a server to trust. It
holds a digest, which can only pick among the options that this user has given before.
"""

import hashlib
import json
import os
import re
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from turnstate.agent import Agent
from turnstate.cli import inputs
from turnstate.cli.home import home
from turnstate.errors import UsageError
from turnstate.model import Model
from turnstate.tools.mcp.config import mcp_servers
from turnstate.transport.endpoint import url_variable


def _absolute(reference: str | None) -> str | None:
    path, _, name = (reference or "").rpartition(":")
    return f"{Path(path).absolute()}:{name}" if path else reference


@dataclass(frozen=True)
class Launch:
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    tools: list[str] = field(default_factory=list)
    mcp: list[str] = field(default_factory=list)
    instructions: str | None = None
    agent: str | None = None
    deps: str | None = None
    task: list[str] = field(default_factory=list)
    text_calls: bool = False
    fallback: list[str] = field(default_factory=list)
    key_server: str | None = None
    """Once remembered: a digest of where the key in `api_key_env` went."""

    @classmethod
    def of(
        cls,
        model: str | None,
        base_url: str | None,
        api_key_env: str | None,
        tools: list[Path] | None,
        mcp: list[Path] | None,
        instructions: str | None,
        agent: str | None,
        deps: str | None,
        task: list[Path] | None,
        text_calls: bool,
        fallback: list[str] | None,
    ) -> Self:
        files, configs, tasks = (
            [str(path.absolute()) for path in paths or []] for paths in (tools, mcp, task)
        )
        return cls(
            model,
            base_url,
            api_key_env,
            files,
            configs,
            instructions,
            _absolute(agent),
            _absolute(deps),
            tasks,
            text_calls,
            fallback or [],
        )

    @classmethod
    def of_agent(cls, agent: str | None, deps: str | None) -> Self:
        return cls(agent=_absolute(agent), deps=_absolute(deps))

    @classmethod
    def recall(cls, label: str | None) -> Self | None:
        path = home() / "launches" / f"{label}.json"
        if not (re.fullmatch(r"[0-9a-f]{32}", label or "") and path.is_file()):
            return None
        return cls(**json.loads(path.read_bytes()))

    def remember(self) -> str | None:
        if re.search("[@?]", self.base_url or ""):
            return None  # It may hold a password.
        kept = replace(self, key_server=self._server() if self.api_key_env else None)
        text = json.dumps({key: value for key, value in asdict(kept).items() if value})
        label, folder = hashlib.sha256(text.encode()).hexdigest()[:32], home() / "launches"
        try:
            home().mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
                file.write(text)
            Path(file.name).replace(folder / f"{label}.json")
        except OSError:
            return None  # The run does not need it, and `resume` will ask for the options.
        return label

    def over(self, earlier: Self) -> Self:
        """What is given now wins. A key that was meant for one server does not go to another."""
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
        """Protocols that have the same one take the same base URL."""
        return url_variable(Model(self.model or "").protocol)

    def _server(self) -> str:
        """A digest of the address, since one from the environment may hold a password."""
        variable = self._url_variable()
        address = self.base_url or f"{variable}={os.environ.get(variable, '')}"
        return hashlib.sha256(address.encode(errors="replace")).hexdigest()

    def with_default_model(self) -> Self:
        if self.agent or self.model:
            return self
        if not (model := os.environ.get("TURNSTATE_MODEL")):
            raise UsageError("Name a model, as in --model ollama:qwen3:8b, or pass --agent.")
        return replace(self, model=model)

    def build(self) -> Agent[Any]:
        if self.agent:
            if self != Launch(agent=self.agent, deps=self.deps):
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
                *(tool for path in self.tools for tool in inputs.tools_in(Path(path))),
                *(server for path in self.mcp for server in mcp_servers(path)),
            ],
            task=self.task or None,
            text_calls=self.text_calls,
            fallback=self.fallback,
            base_url=self.base_url,
            api_key=os.environ[self.api_key_env] if self.api_key_env else None,
        )
