"""The scheduling policy. Everything here is pure: no clock, no store, no Ray."""

from raytrain.scheduling.plan import plan

__all__ = ["plan"]
