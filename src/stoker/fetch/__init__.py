"""Fetches stored rows: routes them to their sources, reads blocks ahead, and gathers a task's rows."""
