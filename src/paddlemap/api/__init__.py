"""The public functions: `export`, `optimize`, `inspect` and `verify`."""
