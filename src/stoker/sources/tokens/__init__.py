"""Files of token ids. Start at `opening`."""
