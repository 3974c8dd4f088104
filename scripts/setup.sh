# Sourced by run.sh and test.sh: makes .venv with the pinned versions, unless it is up to date, and activates it.
# Usage: set_up EXTRAS, where EXTRAS is "" or "[dev]". PYTHON chooses the interpreter, VENV the folder,
# and CONSTRAINTS a file of versions in place of constraints.txt.

PYTEST_WORKERS=(--numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder)

set_up() {
    local root venv constraints wanted python
    root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
    venv=${VENV:-$root/.venv}
    constraints=${CONSTRAINTS:-$root/constraints.txt}
    wanted=$(cat "$root/pyproject.toml" "$constraints" | cksum)$root

    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    if [ "$(cat "$venv/.installed$1" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing into $venv ..." >&2
        local what=(--quiet --constraint "$constraints" --editable ".$1")
        # uv takes seconds where pip takes minutes, but it does not read pip's settings for mirrors.
        (
            cd "$root"
            { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv &&
                "$venv/bin/python" -m uv pip install --compile-bytecode --python "$venv/bin/python" "${what[@]}"; } ||
                "$venv/bin/python" -m pip install "${what[@]}"
        )
        echo "$wanted" >"$venv/.installed$1"
    fi
    PATH=$venv/bin:$PATH
}

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "worldmodel needs Python 3.11 or later; name one with PYTHON=/path/to/python" >&2
    return 1
}
