#!/usr/bin/env bash
# Installs the last commit in two ways, each in a clean environment outside the checkout, and
# checks that it steers with the shipped pack and leaves the installed torch alone. Then it runs the
# tests with every dependency at its lowest version. Any arguments go to pytest.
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

echo 'from dlmengine import Engine; poles: list[str] = Engine.load().pack.poles' >typed.py
mypy typed.py  # against the editable install
mypy --python-executable env/bin/python typed.py

echo "== the lowest versions (on Linux, that torch is a download of 4 GB)"
"${PYTHON:-python3}" -m venv --clear env
python source/python_tests/floors.py | tee floors.txt
env/bin/pip install -q -r floors.txt "$(echo dist/*.whl)[dev]" setuptools pybind11
env/bin/pytest -q -c source/pyproject.toml source/python_tests "$@"
