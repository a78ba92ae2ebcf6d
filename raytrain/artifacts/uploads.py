"""Uploaded files are kept once, by digest. A bundle is a folder of links that gives them their names back."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from raytrain.home import Home


def lay_out(home: Home, bundle_id: str, files: Mapping[str, str]) -> Path:
    if not (folder := home.bundles / bundle_id).is_dir():
        home.bundles.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=home.bundles, prefix="."))
        try:
            for name, digest in files.items():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).symlink_to(os.path.relpath(home.uploads / digest, (staging / name).parent))
            staging.rename(folder)
        except OSError:
            shutil.rmtree(staging)
            if not folder.is_dir():
                raise
    return folder
