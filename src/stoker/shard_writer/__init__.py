"""Writes a dataset as shuffled WebDataset shards."""

from stoker.shard_writer.packer import Packed, pack

__all__ = ["Packed", "pack"]
