#!/usr/bin/env bash
# A browser for the simulator's report.
set -euo pipefail
apt-get install -y -qq --no-install-recommends chromium
