#!/usr/bin/env bash
# promtool, for the metrics, alert rules and dashboard; a browser for the status page;
# systemd-analyze for the unit file.
set -euo pipefail
apt-get install -y -qq --no-install-recommends prometheus chromium systemd
