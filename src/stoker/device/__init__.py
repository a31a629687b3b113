"""Delivers batches on a GPU, and leaves to it the work on images that it does better."""
