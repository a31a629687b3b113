"""`dataset.show()`: rows become tiles (tiles.py, levels.py), and tiles a contact sheet (sheet.py)."""
