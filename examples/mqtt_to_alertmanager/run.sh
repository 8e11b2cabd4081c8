#!/usr/bin/env bash
# A sensor on MQTT fails, and Alertmanager receives the alert. Everything runs on loopback.
# Needs driftband, mosquitto, curl and Alertmanager.
set -euo pipefail
cd "$(dirname "$0")"
PATH=$PATH:/usr/sbin
mqtt_port=${MQTT_PORT:-1883}
alertmanager_address=127.0.0.1:${ALERTMANAGER_PORT:-9093}
work_directory=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -r "$work_directory"' EXIT

wait_until() {
  for _ in $(seq 1500); do "$@" && return; sleep 0.2; done
  cat "$work_directory"/*.log >&2
  return 1
}
print_fan_alert() { curl -s "http://$alertmanager_address/api/v2/alerts" | grep fan7; }

mosquitto -p "$mqtt_port" 2>"$work_directory/mosquitto.log" &
"$(command -v alertmanager || echo prometheus-alertmanager)" --config.file=alertmanager.yml \
  --web.listen-address="$alertmanager_address" --cluster.listen-address= \
  --storage.path="$work_directory" 2>"$work_directory/alertmanager.log" &
driftband serve --config driftband.toml --mqtt "127.0.0.1:$mqtt_port" \
  --alertmanager "http://$alertmanager_address" 2>"$work_directory/driftband.log" &

wait_until grep -qs "Reading plant/#" "$work_directory/driftband.log"
python fan.py "$mqtt_port"
wait_until print_fan_alert
