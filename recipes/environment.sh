# shellcheck shell=bash
# Source this file, then call `use_lmkit [EXTRAS]`. It installs this checkout into .venv, or into
# $LMKIT_VENV, unless that has been done, and activates it.

use_lmkit() {
    local root venv stamp wanted
    root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
    venv=${LMKIT_VENV:-$root/.venv}
    stamp=$venv/lmkit-installed${1:+-$1}
    wanted="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" "$root/setup.py" \
        "$root"/lmkit/kernels/cpu/csrc/*.{cpp,h} | cksum)"
    [[ -x $venv/bin/python ]] || "${PYTHON:-python3}" -m venv "$venv"
    if [[ $(cat "$stamp" 2> /dev/null) != "$wanted" ]]; then
        echo "Installing lmkit into $venv" >&2
        "$venv/bin/python" -m pip install --quiet --no-compile --constraint "$root/constraints.txt" \
            --editable "$root${1:+[$1]}" >&2
        # pip would compile on one core, with the packages' own tests and without lmkit. Like pip,
        # this passes over the files that a package keeps for other versions of Python.
        "$venv/bin/python" -W ignore -m compileall -qq -j 0 -x 'site-packages/(.*/tests|databricks)/' \
            "$venv/lib" "$root/lmkit" "$root/cli" || true
        echo "$wanted" > "$stamp"
    fi
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}
