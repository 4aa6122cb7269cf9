#!/bin/sh
# Flags, or a command such as `check`, go to Larder. A program, such as `memcached` or `sh`, is run.
set -eu

case ${1:--} in
-*) set -- larder "$@" ;;
*) command -v "$1" >/dev/null || set -- larder "$@" ;;
esac
exec "$@"
