#!/usr/bin/env bash
# Installs the last commit as a wheel and from a git URL, each into a new environment, and runs
# the pipeline there. It takes some minutes, so it is not among the tests that run.sh runs.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$root" "$work/clone"
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir "$work" "$work/clone"

for package in "$work"/lmkit-*.whl "git+file://$root"; do
    cd "$(mktemp -d "$work/run.XXXX")"
    "${PYTHON:-python3}" -m venv env
    env/bin/pip install --quiet --constraint "$root/constraints.txt" "$package"
    cp "$root/LICENSE" text.source
    cp "$root/LICENSE" text.target
    env/bin/lmkit preprocess --train text.source
    env/bin/lmkit pretrain --arch bart-tiny --max-update 2
    env/bin/lmkit finetune --model checkpoints --trainpref text -s source -t target \
        --max-update 2 --save-dir tuned
    env/bin/lmkit generate --model tuned --max-len 5 < text.source |
        env/bin/lmkit score --metric bleu --metric rouge --ref text.target
    echo "works: $package"
done
