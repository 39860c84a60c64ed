"""Expressions in CEL. `cel-expr-python` parses, checks and evaluates them."""
