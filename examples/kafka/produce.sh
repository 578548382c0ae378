#!/bin/sh
# Sends a file of records with kcat:  produce.sh RUN_FOLDER FILE
# They have no key, so the grouper moves each to its group's partition.
set -eu
name=$(sed -n 's/^  "name": "\(.*\)",$/\1/p' "$1/run.json")
kcat -F "$1/client.properties" -P -t "$name.trajectories" -l "$2"
