#!/usr/bin/env bash
# Checks and times slimstep on this machine's GPU, with no network, and writes gpu-report.md.
# It leaves Python's environment as it is. PYTHON names the interpreter that has torch.
# Arguments go to gpu_check.py: for example --report FILE, or --patience 5 on few cores.
set -euo pipefail
bundle=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=${PYTHON:-python3}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT

"$python" -m pip install --quiet --no-index --no-deps --no-cache-dir --target "$site" "$bundle"/wheels/*.whl
PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} "$python" "$bundle/benchmarks/gpu_check.py" "$@"
