"""One file per format. Each implements `stoker.core.source.Source`."""
