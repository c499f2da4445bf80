#!/usr/bin/env bash
# Adds libFuzzer's coverage and overflow checks to the crates that parse input, so that no library is compiled again.
[[ ${CARGO_PKG_NAME:-} == gradhive-@(data|serve) && $CARGO_CRATE_NAME != build_script_build ]] || exec "$@"
exec "$@" -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares} \
    -Coverflow-checks=on -Cdebug-assertions=on
