"""Stoker beside its peers. docs/performance.md gives the method, and `--help` the options."""
