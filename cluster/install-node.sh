#!/usr/bin/env bash
# The launcher files run this on every node, in the copy of the repository that they put there.
# Ray needs the same Python and the same Ray on all of them.
set -euo pipefail
cd "$(dirname "$0")/.."

command -v g++ >/dev/null && command -v make >/dev/null && python3 -c 'import ensurepip' ||
  { sudo apt-get update && sudo apt-get install --yes g++ make python3-dev python3-venv; }
make install
[ $# -eq 0 ] || .venv/bin/pip install --quiet --constraint constraints.txt "$@"

# Ray's launcher runs its commands in an interactive shell.
line="export PATH=$PWD/.venv/bin:\$PATH RAYTRAIN_HOME=/var/lib/raytrain/home RAY_USAGE_STATS_ENABLED=0"
grep -qxF "$line" ~/.bashrc || echo "$line" >>~/.bashrc
