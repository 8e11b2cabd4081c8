"""Publish a day of a fan's vibration, one reading per minute. The noise grows in the last hour."""

import json
import random
import sys
import time

from paho.mqtt.publish import multiple

now = int(time.time())
rng = random.Random(0)
messages = []
for minute in range(-1440, 0):
    noise_sd = 0.05 if minute < -60 else 0.4
    reading = {"time": now + 60 * minute, "vibration": rng.gauss(2.5, noise_sd)}
    messages.append({"topic": "plant/fan7", "payload": json.dumps(reading), "qos": 1})
multiple(messages, hostname="127.0.0.1", port=int(sys.argv[1]))
