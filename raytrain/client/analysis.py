"""Comparisons and scaling fits."""

from raytrain.client.base import Base


class Analysis(Base):
    pass
