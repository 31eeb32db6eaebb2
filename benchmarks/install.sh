#!/usr/bin/env bash
# Installs align as a user would, from a built wheel and from a git URL, and uses each install in an empty folder.
#
#   benchmarks/install.sh [wheel] [git]
#
# The wheel holds the working tree, and the git install holds HEAD. The frameworks take 7 GB in a temporary folder;
# set ALIGN_ENVS to environments that exist, such as this checkout's .envs, to skip that.
# ALIGN_INSTALL_STEPS=2 shortens the run of glm52.
set -euo pipefail

checkout=$(cd -P "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$checkout/build.sh" harness
uv=$checkout/.venv/bin/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH VIRTUAL_ENV
ALIGN_ENVS=$(realpath -m "${ALIGN_ENVS:-$work/envs}")
export ALIGN_ENVS

# expect STATUS TITLE COMMAND...
expect() {
    local status=0 start=$SECONDS
    "${@:3}" >"$work/log" 2>&1 || status=$?
    if [[ $status != "$1" ]]; then
        cat "$work/log"
        echo "FAILED  $2: exit status $status, expected $1"
        exit 1
    fi
    printf 'ok  %4d s  %s\n' $((SECONDS - start)) "$2"
}

printed() {
    grep -qE -- "$1" "$work/log" || { cat "$work/log" && echo "FAILED  the output lacks: $1" && exit 1; }
}

diff_without_frameworks() {
    expect 1 "torch is not installed" "$bin/python" -c 'import torch'
    expect 1 "paddle is not installed" "$bin/python" -c 'import paddle'
    "$bin/python" -c '
import numpy
from safetensors.numpy import save_file

x = numpy.linspace(1, 2, 64, dtype="float32")
for name, value in {"a": x, "same": x, "other": x * 1.5}.items():
    save_file({"logits": value}, f"{name}.safetensors")'
    expect 0 "align diff passes equal files" "$bin/align" diff a.safetensors same.safetensors
    expect 1 "align diff fails unequal files" "$bin/align" diff a.safetensors other.safetensors
    printed logits
}

run_bundled_case() {
    expect 0 "align setup" "$bin/align" setup
    expect 0 "align run glm52" "$bin/align" run glm52 --json ${ALIGN_INSTALL_STEPS:+--set "train.steps=$ALIGN_INSTALL_STEPS"}
    printed '"verdict": ?"(rounding|bitwise)"'
    grep -oE '"state": ?"[a-z]+", ?"blockers": ?\[[^]]*\]' "$work/log" || true
}

test_own_cases() {
    mkdir -p repository/cases && cd repository
    echo 'def test_unrelated(): assert 1 + 1 == 2' >test_unrelated.py
    cat >cases/mine.yaml <<'END'
model: {tiny: glm_moe_dsa}
data: {seed: 1, length: 24}
train: {steps: 2}
sides:
  torch: {backend: megatron}
  paddle: {backend: paddle}
END
    expect 0 "the plugin is inert unless asked" "$bin/pytest" -q
    printed '^1 passed'
    expect 1 "a case with no baseline fails" "$bin/pytest" --align-cases cases
    printed 'align freeze'
    expect 0 "align freeze" "$bin/align" freeze cases/mine.yaml
    printf '[pytest]\nalign_cases = cases\n' >pytest.ini
    expect 0 "pytest runs the user's case" "$bin/pytest" -v
    printed 'mine.*PASSED'
}

(($#)) || set -- wheel git
for way in "$@"; do
    echo "== from $way"
    case $way in
    wheel)
        expect 0 "build the wheel" "$uv" build --wheel --out-dir "$work/dist" "$checkout"
        package=$(echo "$work"/dist/*.whl)
        ;;
    git) package=git+file://$checkout ;;
    *) echo "usage: benchmarks/install.sh [wheel] [git]" >&2 && exit 2 ;;
    esac
    mkdir -p "$work/$way/empty" && cd "$work/$way/empty"
    bin=$work/$way/venv/bin
    expect 0 "create an environment" "$uv" venv --python "$checkout/.venv/bin/python" ../venv
    expect 0 "install" "$uv" pip install --python "$bin/python" "$package"
    diff_without_frameworks
    run_bundled_case
    test_own_cases
done
echo "all passed"
