#!/usr/bin/env bash
# A compiler launcher for CMake. It keeps ptxas's report on each source in $PTXAS_REPORTS, so that
# test_compiler_report.py need not compile that again.
source=$(printf '%s\n' "$@" | grep '\.cu$')
# Only Hopper's reports are read, and no GPU runs this code, so the rest need not be optimised.
# Arrays are then constructed through a function pointer, so ptxas cannot size the stack.
[[ $source == */sm90/* || -n ${EVERYTHING:-} ]] ||
  exec "$@" --Ofast-compile=max --Werror=all-warnings -Xptxas=--suppress-stack-size-warning
report=$PTXAS_REPORTS/$(basename "$(dirname "$source")")/$(basename "$source").txt
mkdir -p "$(dirname "$report")"
"$@" -Xptxas=-v --Werror=all-warnings 2>"$report" || { cat "$report" >&2 && exit 1; }
