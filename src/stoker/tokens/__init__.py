"""`Dataset.pack_tokens`: documents packed into rows of one length. Start at `node`."""
