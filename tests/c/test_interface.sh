#!/bin/sh
# Compares the header with interface.txt: each function, constant, struct size and member offset, on
# a 64-bit machine. Compiled programs rely on those lines, so one may change only with the soname.
# usage: test_interface.sh [--print]
set -eu
here=$(cd "$(dirname "$0")" && pwd)
header=$here/../../include/nibblemm.h
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

grep -v '^#include' "$header" | ${CC:-cc} -E -P - | tr -s '\n ' ' ' | awk '
    function show(what, number) { printf "printf(\"%s %%ld\\n\", (long)(%s));\n", what, number }
    BEGIN {
        RS = ";"
        print "#include <stdio.h>\nint main(void) {"
        show("NMM_NAME_BYTES", "NMM_NAME_BYTES")
        show("NMM_ALIGNMENT", "NMM_ALIGNMENT")
    }
    { sub(/^ *(__attribute__\(\(visibility\("default"\)\)\) )?/, "") }
    /^(typedef )?enum/ {
        for (i = 1; i < NF; i++) if ($(i + 1) == "=") show($i, $i)
        next
    }
    /^typedef struct .*\{/ { struct = $3; sub(/^[^{]*\{ */, "") }
    struct && /^\}/ { show(struct " size", "sizeof(" struct ")"); struct = ""; next }
    struct {
        type = $1 == "const" ? $1 " " $2 : $1
        for (i = $1 == "const" ? 3 : 2; i <= NF; i++) {
            declared = $i; sub(/,/, "", declared)
            member = declared; gsub(/\*|\[.*/, "", member)
            if (member != "reserved")
                show(struct ": " type " " declared " at", "offsetof(" struct ", " member ")")
        }
        next
    }
    NF { printf "puts(\"%s\");\n", $0 }
    END { print "}" }' >"$work/print.c"
${CC:-cc} -include "$header" "$work/print.c" -o "$work/print"

if [ "${1:-}" = --print ]; then
    "$work/print"
elif ! "$work/print" | diff "$here/interface.txt" -; then
    echo "If lines were only added: sh tests/c/test_interface.sh --print >tests/c/interface.txt"
    exit 1
fi
