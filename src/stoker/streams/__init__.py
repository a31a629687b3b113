"""Runs streams: rows that are not counted, made a window at a time by the engine's programs and workers."""
