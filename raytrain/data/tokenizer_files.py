"""Copies a tokenizer's files for transformers, which would open any path that their settings name."""

import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from raytrain.hub import limit_waiting

_VOCABULARIES = ("tokenizer.json", "*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "*.tiktoken")
_COPIED = (*_VOCABULARIES, "added_tokens.json", "chat_template.jinja")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_TEXTS = ("tokenizer_class", "model_type", "chat_template", "padding_side", "truncation_side", "errors")


def stage_tokenizer(name: str, revision: str, target: Path) -> None:
    if not (source := Path(name)).is_absolute():
        from huggingface_hub import snapshot_download

        limit_waiting()
        patterns = [*_COPIED, *_SETTINGS]
        source = Path(
            snapshot_download(name, revision=revision or None, allow_patterns=patterns, ignore_patterns="*/*")
        )
    for path in source.iterdir():
        if path.name in _SETTINGS:
            settings = json.loads(path.read_bytes())
            (target / path.name).write_text(
                json.dumps({k: v for k, v in settings.items() if _is_harmless(k, v)})
            )
        elif any(fnmatch(path.name, pattern) for pattern in _COPIED):
            (target / path.name).symlink_to(path)


def _is_harmless(key: str, value: Any) -> bool:
    is_about_tokens = key.endswith(("_token", "_tokens", "_tokens_decoder"))
    return is_about_tokens or key in _TEXTS or (isinstance(value, bool | int | float) and "file" not in key)
