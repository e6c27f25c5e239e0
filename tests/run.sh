#!/usr/bin/env bash
# Installs what the tests need and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source recipes/environment.sh
use_lmkit dev
exec python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup "$@"
