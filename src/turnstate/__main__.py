from turnstate.cli import app

app(prog_name="turnstate")
