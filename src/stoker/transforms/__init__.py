"""Steps on columns and rows. Each implements `stoker.core.transform.Transform`."""
