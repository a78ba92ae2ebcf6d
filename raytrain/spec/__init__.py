"""The spec: its schema, presets and loading."""

from raytrain.spec.loading import SpecFile, load_spec, parse_spec
from raytrain.spec.schema import Spec
from raytrain.spec.sections.sources import Data, Source

__all__ = ["Data", "Source", "Spec", "SpecFile", "load_spec", "parse_spec"]
