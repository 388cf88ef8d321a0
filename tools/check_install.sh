#!/usr/bin/env bash
# Installs the last commit in new environments outside the checkout: from a git URL, with and without
# nvcc, and from the sdist's wheel, beside the newest and the oldest torch. Each must hold every file
# of the packages, pass `diffpillars check` and run the demo. It needs uv, and downloads torch.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone -q "$(git rev-parse --show-toplevel)" "$work/clone"
cd "$work"
url="git+file://$work/clone"
oldest=$(grep -oPm1 '(?<=^    "torch>=)[0-9.]+' clone/pyproject.toml)
git -C clone ls-files diffpillars dp_kernels > files

fail() {
    echo "FAILED: $1" >&2
    exit 1
}

# Tries the environment $1, whose GPU kernel for the IoU must be listed as $2, and removes it.
try_out() {
    local packages file
    packages=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
    while read -r file; do
        cmp "clone/$file" "$packages/$file" || fail "$file was not installed as it is committed"
    done < files
    "$1/bin/diffpillars" info | grep -E '^(diffpillars|torch|box_iou_3d) ' | tee info.txt
    grep -qE "^box_iou_3d .* $2 " info.txt || fail "the IoU's GPU kernel should be: $2"
    "$1/bin/diffpillars" check > check.txt || fail "$(cat check.txt)"
    tail -n 1 check.txt
    "$1/bin/diffpillars" demo --out "$1/demo"
    rm -rf "$1"
}

if command -v "${CUDA_HOME:+$CUDA_HOME/bin/}nvcc" > /dev/null; then
    gpu_kernel=CUDA
else
    gpu_kernel="not built"
fi

echo "== pip, from git, with any nvcc"
python3 -m venv from-git
from-git/bin/pip install -q "$url"
try_out from-git "$gpu_kernel"

echo "== uv, from git, without nvcc"
uv venv -q --python python3 no-nvcc
CUDA_HOME=$work uv pip install -q --python no-nvcc "$url"
try_out no-nvcc "not built"

uv build -q --python python3 --out-dir dist clone
for torch in "torch" "torch==$oldest.*"; do
    echo "== the sdist's wheel, beside $torch"
    uv venv -q --python python3 wheel
    uv pip install -q --python wheel "$torch" dist/*.whl
    try_out wheel "$gpu_kernel"
done
echo "All four installs passed."
