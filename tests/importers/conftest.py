import copy
import json

import pytest

from raytrain.importers import import_configs

NEOX = {
    "num_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "seq_length": 32,
    "pos_emb": "rotary",
    "train_iters": 200,
    "train_micro_batch_size_per_gpu": 2,
}
NANOTRON = {
    "model": {
        "init_method": {"std": 0.03},
        "model_config": {
            "num_hidden_layers": 2,
            "hidden_size": 64,
            "num_attention_heads": 4,
            "intermediate_size": 96,
            "vocab_size": 300,
        },
    },
    "parallelism": {"dp": 3},
    "tokens": {"train_steps": 200, "sequence_length": 32, "micro_batch_size": 2},
    "optimizer": {"learning_rate_scheduler": {"learning_rate": 0.002, "lr_warmup_steps": 10}},
}


@pytest.fixture
def imported(tmp_path):
    """Imports a file for each text."""

    def read(*texts, workers=1):
        paths = [tmp_path / f"{index}.yml" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return import_configs(paths, workers)

    return read


def _changing(base, imported):
    def read(changes=None, workers=1, **more):
        values = copy.deepcopy(base)
        for key, value in {**(changes or {}), **more}.items():
            *sections, name = key.split(".")
            mapping = values
            for section in sections:
                if not isinstance(mapping.get(section), dict):
                    mapping[section] = {}
                mapping = mapping[section]
            mapping[name] = copy.deepcopy(value)
        return imported(json.dumps(values), workers=workers)

    return read


@pytest.fixture
def neox(imported):
    """Imports a small config, with changes by dotted key."""
    return _changing(NEOX, imported)


@pytest.fixture
def nanotron(imported):
    return _changing(NANOTRON, imported)


@pytest.fixture
def lost():
    return lambda result: {each.key: each.note for each in result.group("unsupported")}
