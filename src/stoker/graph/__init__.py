"""A dataset as a tree of nodes, each a mapping of row numbers, and the work that makes its rows."""
