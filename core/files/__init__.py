"""File system utilities: atomic writes, locks, temporary directories and generated tables."""
