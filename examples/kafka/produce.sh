#!/bin/sh
# Sends a file of records with kcat:  produce.sh RUN_FOLDER FILE
# They have no key, so the grouper moves each to its group's partition.
set -eu
field() { sed -n "s/^  \"$1\": \"\(.*\)\",\$/\1/p" "$2/run.json"; }
kcat -P -b "$(field bootstrap "$1")" -t "$(field name "$1").trajectories" -l "$2"
