"""Stoker feeds PyTorch training from data where it already lies."""

from stoker.core.errors import ConfigError, DataError, StokerError, WorkerError

__all__ = ["ConfigError", "DataError", "StokerError", "WorkerError"]
