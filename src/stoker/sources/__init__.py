"""One file per format. Each implements `stoker.protocols.source.Source`."""
