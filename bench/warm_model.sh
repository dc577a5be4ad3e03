#!/usr/bin/env bash
# Times a model's cold warm, its check and, on a GPU, its preload. Choose the cores with taskset.
#
#   bench/warm_model.sh BIN CONFIG [OPTION]...    BIN holds kmint and bench_preload
set -euo pipefail
bin=$1
model=(--model "$2" --target "${TARGET:-h100}" "${@:3}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export KMINT_CACHE=$scratch/cache KMINT_PACKS='' KMINT_REMOTE=''

TIMEFORMAT='warm on '$(env -u OMP_NUM_THREADS nproc)' cores: %R s (%U s user, %S s system)'
time "$bin/kmint" warm "${model[@]}" 2> >(grep -v '^\[' >&2)

TIMEFORMAT='check: %R s'
for _ in 1 2 3 4 5; do
    time "$bin/kmint" check "${model[@]}" >/dev/null 2>&1
done

"$bin/kmint" plan "${model[@]}" >"$scratch/manifest.json" 2>/dev/null
for _ in 1 2 3; do
    printf 'preload: '
    "$bin/bench_preload" "$scratch/manifest.json" || break
done
