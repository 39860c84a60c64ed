"""Decide about tool calls: their terms, words from outside, and what `call.yaml` names."""
