#!/bin/sh
# Runs the C tests and the fuzzers under ASan and UBSan, and the concurrent tests under TSan.
# usage: tests/sanitize.sh BUILD_FOLDER JOBS [SECONDS]
# With SECONDS, it runs only the fuzzers, each for that long. Their corpus stays in the build.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
build=$1 jobs=$2 seconds=${3:-}
export ASAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1

"$root/tools/set-up" build
"$root/tools/set-up" sanitize

# usage: check FOLDER TARGETS TESTS CMAKE_OPTIONS...
check() {
    folder=$build/$1 targets=$2 tests=$3
    shift 3
    CC=clang cmake -S "$root" -B "$folder" --log-level=WARNING -DNIBBLEMM_WERROR=ON "$@"
    # shellcheck disable=SC2086
    MAKEFLAGS=-s cmake --build "$folder" --parallel "$jobs" --target $targets
    (cd "$folder" && ctest --parallel "$jobs" --output-on-failure --no-tests=error -R "$tests" \
        -LE 'large|uninstrumented' --timeout 0)
}

check address all "${seconds:+fuzz_}." -DNIBBLEMM_SANITIZE=address,undefined -DNIBBLEMM_FUZZ=ON \
    -DNIBBLEMM_FUZZ_SECONDS="${seconds:-4}"
[ -z "$seconds" ] || exit 0
check thread 'test_threads test_tuning test_cuda_driver' 'test_(threads|tuning|cuda_driver)' \
    -DNIBBLEMM_SANITIZE=thread
