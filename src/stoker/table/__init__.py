"""Rows as they travel through a pipeline, and their conversion to and from Python values and tensors."""
