"""Stoker beside its peers. README.md gives the method, and `--help` the options."""
