"""`dataset.show()`: rows become tiles (tiles.py, levels.py, marks.py), and tiles a sheet (sheet.py)."""
