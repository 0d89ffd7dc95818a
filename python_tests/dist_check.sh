#!/usr/bin/env bash
# Installs the last commit in two ways, each in a clean environment outside the checkout, and
# checks that it steers with the shipped pack and leaves the installed torch alone.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone -q "$checkout" source
python -m build --no-isolation --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }

for target in dist/*.whl "git+file://$checkout"; do
    echo "== $target"
    "${PYTHON:-python3}" -m venv --clear env
    env/bin/pip install -q torch==2.13.0
    before=$(ls -id env/lib/*/site-packages/torch-*.dist-info)
    env/bin/pip install -q "$target"
    after=$(ls -id env/lib/*/site-packages/torch-*.dist-info)
    [ "$before" = "$after" ] || { echo "torch was replaced: $before, then $after"; exit 1; }
    env/bin/dlmengine generate "I think this is" --steer sports --seed 0 --json | tee row.json
    grep -q '"sports"' row.json
done
echo "Both installs steer."
