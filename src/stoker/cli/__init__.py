"""The `stoker` command."""

from stoker.cli.app import main

__all__ = ["main"]
