"""Measurements of Stoker alone, each against a stated limit."""
