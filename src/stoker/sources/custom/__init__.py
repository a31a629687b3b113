"""Formats that are described by a plain object: a user's own, HDF5 and Zarr."""
