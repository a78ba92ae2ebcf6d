"""From a spec's sources to documents."""
