#!/bin/bash
# Runs a GPU kernel of every kind under compute-sanitizer's memcheck, racecheck and synccheck.
# usage: tests/compute_sanitizer.sh COMMAND LOG_FOLDER [JOBS]
# $SANITIZER_PREFIX goes before each run, such as "timeout 60".
set -eu
export command=$1 logs=$2 NIBBLEMM_LINE_INFO=1
jobs=${3:-$(nproc)}

# Each row is one trial: a name, the code, a scheme, a pattern of configs, and which of the trials
# that `check` makes of those. For a scheme that quantizes X, the first has codes and the second bf16.
# Any further words are options of `check`.
any_card='
async-parts      sm_80 w4a16-g128-zp  async-m8-*-g1x2-*-k2     1
async-int4       sm_80 w4a4-h64       async-m64-*-k1           3
async-table      sm_80 lut4x2-g64     async-m16-*-k1           1
async-e4m3       sm_80 fp8-b128       async-m32-*-k1           2
async-experts    sm_80 nvfp4          async-m16-n128-*-k1      1 --experts 5 --gated --shape 70x128x2880
weights-fp4      sm_80 nvfp4          weights                  1
weights          sm_80 w3a16-g64-zp   weights                  1'
hopper='
mma-groups       sm_90 nf4-g128       mma-m8-*-g1x4-*-k1       1
mma-cluster      sm_90 w4a8-g64       mma-m16-*-k4             2
mma-registers    sm_90 nf3-g32        mma-m8-*-k1-regs         1
wgmma-groups     sm_90 fp8a16         wgmma-m32-*-g1x2-*-k1    1
wgmma-cluster    sm_90 w4a16-h4096    wgmma-m64-*-k2           1
wgmma-sheets     sm_90 w8a8           wgmma-m128-*-g2x1-*-k1   2
wgmma-copies     sm_90 w4a8           wgmma-m80-*-k1           1
wgmma-tall       sm_90 w4a8           wgmma-m256-*             2
mma-experts      sm_90 lut4-g64       mma-m8-n128-*-k2         1 --experts 7 --gated --shape 20x256x2880
wgmma-experts    sm_90 mxfp4          wgmma-m128-n256-*-k1*    1 --experts 5 --gated --silu --shape 400x384x2880
wgmma-straddles  sm_90 q4_k           wgmma-m256-*             1 --experts 3 --overlap --gated --silu --shape 600x384x512
wgmma-residual   sm_90 w4a8           wgmma-m128-n256-*        1 --residual --dtype bf16 --shape 130x264x256 --shape 128x256x128
wgmma-scaled     sm_90 fp8-b128       wgmma-m1??-*-k1          2'
kinds=$any_card
if "$command" info | grep -q sm_90a; then kinds+=$hopper; fi

# One warning of racecheck's is false: docs/architecture.md explains it.
is_clean() {
    grep -q 'all [1-9].* passed' "$1" && grep -q 'SUMMARY.*[ (]0 errors' "$1" &&
        ! grep 'Race reported' "$1" | grep -qv 'Warning: .* between Write access at barrier_init'
}

run() {
    local tool=$1 name=$2 arch=$3 scheme=$4 pattern=$5 trial=$6 verdict=passed
    local log=$logs/$tool-$name.txt
    # Ragged edges; a ring that wraps; and, unless a CTA has one tile anyway, several tiles a CTA.
    local shapes=(--shape 67x136x300 --shape 9x72x4096)
    if [[ $pattern != *-k[24] ]]; then shapes+=(--shape 9x40008x128); fi
    if [ "$tool" = racecheck ]; then export NIBBLEMM_RACECHECK=1; fi
    # shellcheck disable=SC2086
    ${SANITIZER_PREFIX:-} compute-sanitizer --tool "$tool" --print-limit 200 --show-backtrace device \
        "$command" check --device cuda --arch "$arch" --scheme "$scheme" --config "$pattern" \
        --shard "$trial/100000" "${shapes[@]}" "${@:7}" --no-margins --timeout 0 >"$log" 2>&1 &&
        is_clean "$log" || verdict=FAILED
    echo "$verdict $tool $name"
    [ $verdict = passed ]
}
export -f run is_clean

mkdir -p "$logs"
for tool in memcheck synccheck racecheck; do sed -n "s/^./$tool &/p" <<<"$kinds"; done |
    xargs -L 1 -P "$jobs" bash -c 'run "$@"' run
