"""Files as the inputs of a stream. They are parsed by the sources' own code, but never scanned or copied."""
