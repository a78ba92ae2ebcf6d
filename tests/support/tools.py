import os
import shutil

import pytest


def needs(program):
    """`.ci/run` installs these, so there a missing one is a failure."""
    is_excused = not shutil.which(program) and not os.environ.get("CI")
    return pytest.mark.skipif(is_excused, reason=f"{program} is not installed")
