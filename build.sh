#!/usr/bin/env bash
set -euo pipefail
cd -P "$(dirname "${BASH_SOURCE[0]}")"

readonly TOOLS=$PWD/.tools # what had to be fetched because the machine lacked it
readonly STAMP=.venv/align-stamp
readonly ACTIONLINT_VERSION=1.7.12

usage() {
    cat <<'END'
usage: ./build.sh [COMMAND [PYTEST ARGUMENTS]]

  (none)    create or refresh the environments; the command is then .venv/bin/align
  align     the same, then: pytest alignment/ -k glm
  test      the same, then lint, types and all tests but the heavy ones
  quick     the harness environment alone, then lint, types and the tests that start no framework
  lint      the harness environment alone, then lint and types
  harness   the harness environment alone
END
}

say() { printf '%s\n' "$*" >&2; }
fail() { say "build.sh: $*" && exit 2; }
works() { "$@" >/dev/null 2>&1; }

# pyenv's python3 fails in this folder when it has no 3.12, so the system's is tried too.
readonly PYTHONS=(python3 python3.12 /usr/bin/python3)

find_uv() {
    local uv python
    for uv in "$PWD/.venv/bin/uv" "$TOOLS/uv/bin/uv" uv; do
        works "$uv" --version && command -v "$uv" && return
    done
    say "getting uv"
    for python in "${PYTHONS[@]}"; do
        works "$python" -m venv --clear "$TOOLS/uv" || continue
        "$TOOLS/uv/bin/python" -m pip install --quiet "$(grep '^uv==' requirements-dev.txt)" >&2 || continue
        echo "$TOOLS/uv/bin/uv" && return
    done
    fail "cannot get uv: put it on PATH, or install a python3 that has its venv module (Debian: python3-venv)"
}

find_python() {
    local uv=$1 python
    for python in "${PYTHONS[@]}"; do
        works "$python" -c 'import sys; assert sys.version_info >= (3, 8)' || continue
        "$python" -I alignment/launch/python312.py "$uv" "$TOOLS/python"
        return
    done
    echo 3.12 # nothing here can run the search, so it is left to uv
}

harness() {
    local wanted found uv python
    # The folder counts because the environment's scripts hold absolute paths.
    wanted=$(pwd | cat - requirements-dev.txt pyproject.toml | cksum)
    found=$(cat "$STAMP" 2>/dev/null || true)
    if [[ $found == "$wanted" ]] && works .venv/bin/align --version; then
        say "harness: up to date"
        return
    fi
    say "harness: installing into .venv"
    uv=$(find_uv)
    if ! works .venv/bin/python -c ''; then
        python=$(find_python "$uv")
        "$uv" venv --quiet --clear --no-project --python "$python" .venv
    fi
    local options=(--quiet --python .venv --no-deps --compile-bytecode)
    # After a cut-off install packages look whole, and after a move their scripts name the old folder.
    if [[ $found == installing ]] || { [[ -e .venv/bin/pytest ]] && ! grep -qF "$PWD/.venv" .venv/bin/pytest; }; then
        options+=(--reinstall)
    fi
    echo installing >"$STAMP"
    "$uv" pip install "${options[@]}" --requirements requirements-dev.txt
    "$uv" pip install --quiet --python .venv --no-deps --no-build-isolation --editable .
    echo "$wanted" >"$STAMP"
}

environments() {
    harness
    .venv/bin/align setup
}

# Its packages on PyPI only download it, so it comes from PATH or conda-forge.
find_actionlint() {
    local folder=$TOOLS/actionlint-$ACTIONLINT_VERSION conda actionlint
    for actionlint in "$folder/bin/actionlint" actionlint; do
        works "$actionlint" -version && command -v "$actionlint" && return
    done
    for conda in micromamba mamba conda; do
        works command -v "$conda" || continue
        say "getting actionlint with $conda"
        rm -rf "$folder"
        "$conda" create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
            "actionlint=$ACTIONLINT_VERSION" >&2 || continue
        echo "$folder/bin/actionlint" && return
    done
    return 1
}

lint_workflows() {
    local actionlint
    if actionlint=$(find_actionlint); then
        "$actionlint" -shellcheck .venv/bin/shellcheck .github/workflows/*.yml
    else
        say "WARNING: THE WORKFLOWS WERE NOT CHECKED. Put actionlint, or micromamba to fetch it, on PATH."
        [[ ${CI:-} != true ]]
    fi
}

failed=()

# A failure does not stop the checks after it, so that one run shows all there is to mend.
check() {
    say "== $1"
    "${@:2}" || failed+=("$1")
}

lint() {
    check "ruff check" .venv/bin/ruff check
    check "ruff format" .venv/bin/ruff format --check
    check mypy .venv/bin/mypy
    check shellcheck .venv/bin/shellcheck build.sh .ci/run benchmarks/*.sh
    check actionlint lint_workflows
}

verdict() {
    ((${#failed[@]})) || return 0
    printf 'FAILED: %s\n' "${failed[@]}" >&2
    return 1
}

# The linters run beside the tests, which often wait, and their output follows pytest's.
# A file's tests stay on one worker, because they often share a run. More than two workers would need more memory than
# a small machine has: each keeps its own frameworks loaded.
lint_and_test() {
    local linting
    lint_log=$(mktemp)
    trap 'rm -f "$lint_log"' EXIT
    (lint && verdict) >"$lint_log" 2>&1 &
    linting=$!
    check pytest .venv/bin/pytest --numprocesses 2 --dist loadfile "$@"
    wait "$linting" || failed+=("lint or types")
    cat "$lint_log" >&2
}

case ${1:-} in
"") environments ;;
harness) harness ;;
align)
    environments
    exec .venv/bin/pytest alignment/ -k glm "${@:2}"
    ;;
lint)
    harness
    lint
    ;;
quick)
    harness
    lint_and_test -m "not stack" "${@:2}"
    ;;
test)
    environments
    lint_and_test -m "not heavy" "${@:2}"
    ;;
-h | --help) usage ;;
*) usage >&2 && exit 2 ;;
esac

verdict
