"""A Mosquitto broker and a device client that the MQTT tests share."""

import json
from contextlib import contextmanager

import mosquitto
from broker import find_free_port
from paho.mqtt.client import CallbackAPIVersion, Client
from support import require_dependency, wait_until


class MqttDevice(Client):
    """Publishes at QoS 1, and keeps what the service publishes, across the broker's restarts."""

    def __init__(self):
        super().__init__(CallbackAPIVersion.VERSION2, "device", clean_session=False)
        self.received = []
        self.acknowledged_ids = []
        self.on_message = lambda _, __, message: self.received.append(
            (message.topic, message.payload)
        )
        self.on_publish = lambda _, __, packet_id, *___: self.acknowledged_ids.append(packet_id)

    @contextmanager
    def connect_to(self, broker):
        self.connect("127.0.0.1", broker.port)
        self.subscribe([("+/intervals/#", 1), ("+/rejects/#", 1)])
        self.loop_start()
        try:
            yield self
        finally:
            self.disconnect()
            self.loop_stop()

    def send_payloads(self, topic, *payloads, retain=False, before_waiting=lambda: None):
        expected_count = len(self.acknowledged_ids) + len(payloads)
        for payload in payloads:
            text = payload if isinstance(payload, str) else json.dumps(payload)
            self.publish(topic, text, qos=1, retain=retain)
        before_waiting()
        wait_until(lambda: len(self.acknowledged_ids) >= expected_count)

    def get_outputs(self, topic_prefix):
        """Return each distinct message once: QoS 1 may repeat one when the broker restarts."""
        received = dict.fromkeys(self.received[:])
        return [
            json.loads(text)
            for topic, text in received
            if topic.split("/", 1)[1].startswith(topic_prefix)
        ]


def create_mqtt_broker(directory, **overrides):
    require_dependency(mosquitto.EXECUTABLE, mosquitto.INSTALL_HINT)
    return mosquitto.Mosquitto(directory, find_free_port(), **overrides)
