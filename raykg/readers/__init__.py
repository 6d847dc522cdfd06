"""Files to Arrow record batches, one module a format. Start at `pieces`."""
