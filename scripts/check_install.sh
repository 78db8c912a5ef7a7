#!/bin/bash
# Installs the last commit as a user would, from a wheel and from a git URL, with only the declared
# dependencies. Then runs what needs the package's data files, away from the checkout.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export QNN_CACHE=off PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

check() {
    venv/bin/qnn demo >/dev/null
    venv/bin/qnn build "$repository/tests/cases/tflite/lstm_int8.tflite" -o built >/dev/null
    test -f venv/lib/python*/site-packages/qnn/py.typed
    echo "qnn runs when installed from $1"
}

"${PYTHON:-python3}" -m venv venv
git clone --quiet "$repository" source
venv/bin/pip wheel --no-deps --wheel-dir wheels ./source
venv/bin/pip install wheels/qnn-*.whl
check "a wheel"

venv/bin/pip install --force-reinstall --no-deps "git+file://$repository"
check "a git URL"

oldest=$(sed -n 's/^ *onnx>=//p' source/setup.cfg)
venv/bin/pip install "onnx==$oldest"
venv/bin/python -c 'import qnn, sys; qnn.save(qnn.load(sys.argv[1]), "model.onnx")' \
    "$repository/tests/cases/tflite/conv_pad_zero_point.tflite"
venv/bin/qnn build model.onnx -o built >/dev/null
echo "qnn writes and reads ONNX with onnx $oldest"
