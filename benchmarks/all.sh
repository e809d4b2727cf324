#!/usr/bin/env bash
# Prints every figure of docs/benchmarks.md, and draws its picture. `make figures` runs it.
set -euxo pipefail
cd "$(dirname "$0")"

slimstep bench
SLIMSTEP_CPU=avx2 ATEN_CPU_CAPABILITY=avx2 slimstep bench --no-peers
PYTHONPATH=$DEEPSPEED slimstep bench --store
PYTHONPATH=$DEEPSPEED SLIMSTEP_CPU=avx2 slimstep bench --store
python speed.py --only memory first_step variants ema in_a_training_loop whole_tensor_rules own_rule
python host_overhead.py
python ../examples/demo.py
python jax_step.py

# Training magnifies rounding, so a loss depends on the number of threads.
export OMP_NUM_THREADS=1
python device_memory.py
python figures.py
for script in streaming_memory resume_memory estimate_error backward_memory sparse_embedding; do
  python $script.py
done
python accuracy.py --rules AdamW
python formats.py small-batch
python formats.py large-batch --only int4 int2 "no momentum"
python formats.py fine-tune --seeds 0 --only int4 int2
python formats.py rules --seeds 0 1
python formats.py rules --seeds 0 1 2 3 4 5 6 7 --only "AdamW, cautious" NAdam LARS
python gradient_store.py error
python gradient_store.py muon --steps 600 --seeds 4
python regimes.py --formats int8 int4 int2 \
  --settings AdamW amsgrad AdamW-0.99-0.9 AdEMAMix LAMB SGD-0.9 Adafactor schedule-free
python cuda_report.py
python triton_report.py
