"""`tokenize`, which starts at `tokenize.py`, and `pack_tokens`, at `node.py` or for a table `table.py`."""
