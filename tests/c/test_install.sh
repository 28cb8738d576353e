#!/bin/sh
# Installs a build, and uses it as a user would: from C and C++, through CMake and through pkg-config.
set -eu
source_dir=$1 build_dir=$2 cmake=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$cmake" --install "$build_dir" --prefix prefix
library_dir=$(dirname "$(find "$work/prefix" -name libnibblemm.so)")
prefix/bin/nibblemm --version

# The library exports exactly what its header declares.
nm -D --defined-only "$library_dir/libnibblemm.so" | awk '{ print $3 }' | sort >exported
sed -n 's/^NMM_API .*[ *]\(nmm_[a-z_]*\)(.*/\1/p' prefix/include/nibblemm.h | sort >declared
diff declared exported
readelf -d "$library_dir/libnibblemm.so" | grep -F 'SONAME' | grep -qF '[libnibblemm.so.0]'

mkdir app
cat >app/CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.18)
project(app C CXX)
find_package(nibblemm 0.1 REQUIRED)
add_executable(linear "$source_dir/examples/linear.c")
target_link_libraries(linear nibblemm::nibblemm m)
add_executable(from_cxx "$source_dir/tests/c/from_cxx.cpp")
target_link_libraries(from_cxx nibblemm::nibblemm)
END
"$cmake" -S app -B app/build -DCMAKE_PREFIX_PATH="$work/prefix"
"$cmake" --build app/build
# Uniform weights rounded to 15 steps are off by 1/15 of their own size.
app/build/linear | grep -q 'w4a16-g128 on .* relative error 0\.06'
app/build/from_cxx

flags="-Wall -Wextra -Wpedantic -Werror
       $(PKG_CONFIG_PATH="$library_dir/pkgconfig" pkg-config --cflags --libs nibblemm)"
export LD_LIBRARY_PATH="$library_dir${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
# shellcheck disable=SC2086
${CC:-cc} -std=c11 "$source_dir/examples/linear.c" -o linear $flags -lm
./linear w8a8 | grep -q 'w8a8 on .* relative error 0\.005'
# shellcheck disable=SC2086
${CXX:-c++} -std=c++11 "$source_dir/tests/c/from_cxx.cpp" -o from_cxx $flags
./from_cxx
