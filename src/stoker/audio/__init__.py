"""The steps of `Dataset.map_audio`."""

from stoker.audio.steps import CenterCrop, LogMel, RandomCrop, Trim

__all__ = ["CenterCrop", "LogMel", "RandomCrop", "Trim"]
