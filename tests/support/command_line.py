"""Run the `turnstate` command."""

import sys
from pathlib import Path

from typer.testing import CliRunner

from turnstate.cli import app

COMMAND = str(Path(sys.executable).with_name("turnstate"))


def invoke(*arguments, **options):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False, **options)


def options_for(model):
    return ["--model", model.name, "--base-url", model.base_url]


def run(model, script, *arguments, **options):
    model.play(script)
    return invoke("run", *options_for(model), *arguments, **options)
