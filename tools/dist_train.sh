#!/usr/bin/env bash
usage='usage: dist_train.sh CONFIG DEVICES [arguments of train.py]'
exec bash "$(dirname "$0")/torchrun.sh" "${2:?$usage}" train.py "$1" "${@:3}"
