"""What every other layer shares: errors, keyed randomness, recycled buffers and small arithmetic."""
