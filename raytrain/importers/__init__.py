"""Configs of GPT-NeoX and nanotron, as specs."""

from raytrain.importers.importing import Imported, import_configs

__all__ = ["Imported", "import_configs"]
