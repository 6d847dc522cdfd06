"""Files to Arrow tables, one module a format."""
