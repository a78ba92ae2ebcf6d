import os
from pathlib import Path

from raytrain.experiments.pipelines import is_a_pipeline
from raytrain.spec import load_spec


def test_a_spec_from_a_pipe_is_still_there_after_the_look_for_stages():
    reading, writing = os.pipe()
    os.write(writing, b"{name: piped, data: {sources: [text.txt]}, train: {steps: 5}}")
    os.close(writing)
    path = Path(f"/dev/fd/{reading}")
    try:
        assert not is_a_pipeline(path)
        assert load_spec(path).spec.name == "piped"
    finally:
        os.close(reading)
