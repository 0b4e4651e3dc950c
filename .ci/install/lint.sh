#!/usr/bin/env bash
# The linter for these scripts.
set -euo pipefail
apt-get install -y -qq --no-install-recommends shellcheck
