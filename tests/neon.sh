#!/bin/sh
# Cross-compiles for 64-bit Arm, and checks the NEON kernels under qemu-user.
# usage: tests/neon.sh [BUILD_FOLDER]
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
build=${1:-$root/build/arm}

"$root/tools/set-up" build
"$root/tools/set-up" arm
cmake -S "$root" -B "$build" --log-level=WARNING -DNIBBLEMM_WERROR=ON -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc
MAKEFLAGS=-s cmake --build "$build" --parallel "$(nproc)" --target nibblemm_command

on_cpu() {
    model=$1
    shift
    qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu "$model" "$build/nibblemm" check --device cpu "$@"
}

# Emulation is slow, so one scheme stands for each decoder, at shapes that reach every micro-kernel.
schemes=w4a4-h32,w4a8-g32,w4a8-g128,w8a8,fp8-b128,fp8a16,w2a16-g32-zp,w3a16-g64,w8a16,nf4-g64,lut3x2
schemes=$schemes,mxfp4,nvfp4
on_cpu neoverse-n1 --arch neon --scheme $schemes \
    --shape 1x70x1184 --shape 8x17x160 --shape 3x65x96 --shape 10x9x288 --shape 11x20x32 \
    --shape 2x260x64

# The same binary must run on a CPU that has no dot product.
on_cpu cortex-a53 --scheme w4a8,nf4-g64 --shape 7x70x160
