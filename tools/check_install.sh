#!/usr/bin/env bash
# Installs the last commit in new environments outside the checkout, and runs the demo in each.
# It needs uv, and fetches two versions of torch.
set -euo pipefail
source="git+file://$(git rev-parse --show-toplevel)"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone -q "${source#git+}" "$work/clone"
cd "$work"

demo() {
    "$1/bin/diffpillars" info | grep -E '^(torch|box_iou_3d) '
    "$1/bin/diffpillars" demo --out "$1/demo"
    rm -rf "$1"
}

echo "== pip, from git, with any nvcc"
python3 -m venv from-git
from-git/bin/pip install -q "$source"
demo from-git

echo "== uv, from git, without nvcc"
uv venv -q --python python3 no-nvcc
CUDA_HOME=$work uv pip install -q --python no-nvcc --refresh-package diffpillars "$source"
demo no-nvcc

uv build -q --python python3 --out-dir dist clone
for torch in "torch" "torch==2.10.*"; do
    echo "== the sdist's wheel, beside $torch"
    uv venv -q --python python3 wheel
    uv pip install -q --python wheel "$torch" dist/*.whl
    demo wheel
done
