"""CSV and JSON Lines: one pass finds their blocks and types, and pyarrow parses a block at a time."""
