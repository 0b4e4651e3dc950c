#!/usr/bin/env bash
# Steps a node's wall clock in the fault tests.
set -euo pipefail
apt-get install -y -qq --no-install-recommends libfaketime
