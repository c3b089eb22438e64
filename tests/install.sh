#!/usr/bin/env bash
# Installs the last commit as users would, outside the checkout and with no framework, and runs the
# demo each time. Then runs the tests that need no framework on the oldest allowed dependencies.
set -euo pipefail
source=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export FEEDLINE_CACHE=$scratch/cache FEEDLINE_TOKEN=for-this-check-only
unset PYTHONPATH

install() {
  rm -rf env
  "${PYTHON:-python3}" -m venv env
  env/bin/pip install --quiet "$@"
}

git clone --quiet "$source" clone
[ ! -d "$source/../shared" ] || ln -s "$source/../shared" shared
install build
env/bin/python -m build --outdir dist clone >build.log
for package in dist/*-abi3-*.whl dist/*.tar.gz "git+file://$scratch/clone"; do
  echo "From $package"
  install "$package"
  env/bin/feedline demo
done

sed -nE '/^dependencies/,/^]/s/ *"([^>]+)>=([^"]+)",.*/\1==\2/p' clone/pyproject.toml >oldest.txt
install dist/*.whl --requirement oldest.txt fsspec hypothesis psutil pytest pytest-timeout
env/bin/feedline demo
cd clone/tests
../../env/bin/pytest --quiet storage/test_{cache,compression,files,records}.py formats/test_lines.py \
  image/test_{splice,png,seek_tables}.py execution/test_caching.py planning/test_streams.py \
  service/test_watching.py project/test_interface.py -k "not tensorflow"
