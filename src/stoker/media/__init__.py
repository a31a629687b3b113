"""Reads sounds and videos through their libraries, and knows nothing of rows or steps."""
