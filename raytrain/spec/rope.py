"""Rotary settings. transformers 5 keeps them in `rope_parameters`, and 4 in several other keys."""

from collections.abc import Mapping
from typing import Any

_SCALARS = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
}
_LOCAL_THETA = "rope_local_base_freq"
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"  # where each kind of layer has its own
KEYS = {*_SCALARS, _LOCAL_THETA, "rope_parameters", "rope_scaling"}


def merged_rope(base: Mapping[str, Any], changes: Mapping[str, Any], *, per_layer: bool) -> dict[str, Any]:
    """The `rope_parameters` of a config with changes on top. transformers would let one key hide another."""
    layers: dict[str, dict[str, Any]] = {_GLOBAL: {}, _LOCAL: {}}
    for config in (base, changes):
        given = config.get("rope_parameters") or {}
        for kind, settings in (given if given.keys() & layers.keys() else {_GLOBAL: given}).items():
            layers[kind] = _updated(layers.get(kind, {}), settings if isinstance(settings, dict) else {})
        layers[_GLOBAL] = _updated(layers[_GLOBAL], config.get("rope_scaling") or {})
        layers[_GLOBAL] |= {name: config[key] for key, name in _SCALARS.items() if key in config}
        layers[_LOCAL] |= {"rope_theta": config[_LOCAL_THETA]} if _LOCAL_THETA in config else {}
    layers = {kind: {"rope_type": "default"} | settings for kind, settings in layers.items()}
    return layers if per_layer else layers[_GLOBAL]


def _updated(settings: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Another type of scaling keeps the base frequency, and none of the old type's numbers."""
    changes = {"rope_type" if key == "type" else key: value for key, value in changes.items()}
    if changes.get("rope_type", settings.get("rope_type")) != settings.get("rope_type"):
        settings = {key: value for key, value in settings.items() if key in _SCALARS.values()}
    return settings | changes


def in_older_spelling(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 and the converters that follow it ignore `rope_parameters`."""
    settings = parameters.get(_GLOBAL) or parameters
    older = {key: settings[name] for key, name in _SCALARS.items() if name in settings}
    if "rotary_pct" not in older:
        older.pop("rotary_emb_base", None)
    if settings.get("rope_type", "default") != "default":
        older["rope_scaling"] = {
            key: value for key, value in settings.items() if key not in _SCALARS.values()
        }
    return older | ({_LOCAL_THETA: parameters[_LOCAL]["rope_theta"]} if parameters.get(_LOCAL) else {})
