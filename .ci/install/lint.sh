#!/usr/bin/env bash
# The linter for these scripts, and the checker of dependencies' licences.
set -euo pipefail
tools="$PWD/target/tools"
mkdir -p "$tools/bin"

apt-get install -y -qq --no-install-recommends shellcheck
if [[ ! -x "$tools/deny/bin/cargo-deny" ]]; then
    micromamba create -y -q -p "$tools/deny" -c conda-forge cargo-deny=0.19.0
fi
ln -sf "$tools/deny/bin/cargo-deny" "$tools/bin/"
