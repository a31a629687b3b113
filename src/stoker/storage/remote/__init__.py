"""Bytes from object stores and HTTP servers. Imported on first use, so local data never loads obstore."""
