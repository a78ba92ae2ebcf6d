"""One reader for each kind of line. Each tells `Attempts` what it finds."""
