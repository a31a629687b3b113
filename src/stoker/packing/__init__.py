"""Writes a dataset as shuffled WebDataset shards."""

from stoker.packing.packer import Packed, pack

__all__ = ["Packed", "pack"]
