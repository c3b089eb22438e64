#!/usr/bin/env bash
# Installs the last commit as users would, outside the checkout: from a wheel, and from a git URL.
# Each runs the demo with no extra, and then the examples for text, sound and video with theirs.
# Last, the core's tests run on the oldest allowed dependencies.
#
# The argument is a Python that has torch and transformers, which are too large to install again.
set -euo pipefail
source=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
frameworks=$("$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
tokenizers=$("$1" -c 'import importlib.metadata as m; print(m.version("tokenizers"))')
scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export FEEDLINE_CACHE=$scratch/cache FEEDLINE_TOKEN=for-this-check-only
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

"${PYTHON:-python3}" -m venv tools
install() { tools/bin/pip --python env/bin/python install --quiet --no-compile "$@"; }
renew() {
  rm -rf env cache data
  "${PYTHON:-python3}" -m venv --without-pip env
}

run_examples() (
  python=$scratch/env/bin/python examples=$scratch/clone/examples
  mkdir data && cd data
  # This comes first, so that nothing which an extra lacks can be found among the frameworks.
  "$python" ../clone/tests/install_data.py
  echo "$frameworks" >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/frameworks.pth"
  "$python" "$examples/pretrain_llama.py" web 1 web.jsonl --steps 2 --length 16 --batch-size 2 --width 8
  "$python" "$examples/speech_ctc.py" speech.jsonl --root recordings --epochs 1
  "$python" "$examples/video_classes.py" videos --epochs 1 --batch-size 4 --size 16
)

git clone --quiet "$source" clone
[ ! -d "$source/../shared" ] || ln -s "$source/../shared" shared
tools/bin/pip install --quiet --no-compile build
tools/bin/python -m build --outdir dist clone >build.log # The wheel is built from the sdist.
wheel=$(echo "$scratch"/dist/*-abi3-*.whl)

for url in "$wheel" "git+file://$scratch/clone"; do
  echo "From $url"
  renew
  install "$url"
  env/bin/feedline demo
  install "feedline[audio,text,video]" "tokenizers==$tokenizers" # The release that transformers takes.
  run_examples
done

echo "With the oldest dependencies"
renew
sed -nE '/^dependencies/,/^]/s/ *"([^>]+)>=([^"]+)",.*/\1==\2/p' clone/pyproject.toml >oldest.txt
install "${wheel}[test]" --requirement oldest.txt
cd clone
../env/bin/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadgroup @tests/core.txt
