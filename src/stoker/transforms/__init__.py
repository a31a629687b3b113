"""Steps on columns and rows. Each implements `stoker.protocols.transform.Transform`."""
