"""Prompts for real models."""

LONG_TEXT = "The parcel left the depot. " * 90
