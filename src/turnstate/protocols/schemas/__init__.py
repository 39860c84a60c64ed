"""JSON Schema as each server takes it. Values are validated locally, against the real one."""
