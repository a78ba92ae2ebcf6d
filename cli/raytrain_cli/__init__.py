"""The `raytrain` command. It is an HTTP client, and imports Ray or torch only where it must."""
