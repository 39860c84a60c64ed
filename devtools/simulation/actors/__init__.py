"""All that surrounds turnstate in a schedule: its callers, its model and its tools."""
