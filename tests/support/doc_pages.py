"""Run the examples of a page of the docs, against a model that does as it is asked."""

import ast
import asyncio
import json
import re
from pathlib import Path

from turnstate.testing import call, say

SAMPLES = {"string": "A-1042", "integer": 4900}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def sample(schema):
    return {name: SAMPLES[field["type"]] for name, field in schema["properties"].items()}


def obliging(request):
    """Call each function once, in order, and then answer."""
    tools = [tool.get("function", tool) for tool in request.body.get("tools", [])]
    functions = [tool for tool in tools if tool.keys() & {"parameters", "input_schema"}]
    for tool in functions[len(request.results) :]:
        return call(tool["name"], sample(tool.get("parameters") or tool["input_schema"]))
    schema = request.body.get("format")
    return say(json.dumps(sample(schema)) if schema else "Hello.")


def run_page(page, serve, **names):
    """Run a page's examples in order. Each must leave any `outcome` completed."""
    code = blocks(page, "python")
    serve("OLLAMA_HOST", "ollama")
    serve("ANTHROPIC_BASE_URL", "messages")
    serve("OPENAI_BASE_URL", "chat" if '"chat:' in "".join(code) else "responses")
    for text in blocks(page, "yaml"):
        Path(text.split()[1]).write_text(text)
    names["__name__"] = "example"
    with asyncio.Runner() as loop:
        for text in code:
            compiled = compile(text, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if pending := eval(compiled, names):
                loop.run(pending)
            outcome = names.get("outcome")
            assert outcome is None or outcome.ok, f"{outcome.explanation}\n\n{text}"
    return names
