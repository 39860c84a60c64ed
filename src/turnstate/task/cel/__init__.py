"""Expressions in CEL. `lark` parses them, and they are evaluated here, with exact numbers."""
