"""Uploaded files are kept once, by digest. A bundle is a folder of links that gives them their names back."""

import os
from collections.abc import Mapping
from pathlib import Path

from raytrain.home import Home
from raytrain.utils.scratch import scratch_folder


def lay_out(home: Home, bundle_id: str, files: Mapping[str, str]) -> Path:
    folder = home.bundles / bundle_id
    if not folder.is_dir():
        try:
            with scratch_folder(home.bundles) as staging:
                for name, digest in files.items():
                    link = staging / name
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(os.path.relpath(home.uploads / digest, link.parent))
                staging.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    return folder
