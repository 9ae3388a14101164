#!/usr/bin/env bash
usage='usage: dist_test.sh CONFIG CHECKPOINT DEVICES [arguments of test.py]'
exec bash "$(dirname "$0")/torchrun.sh" "${3:?$usage}" test.py "$1" "$2" "${@:4}"
