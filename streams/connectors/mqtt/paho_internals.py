"""Every use of the private attributes of Paho, which `PahoClient` checks when it is created."""

from collections.abc import Callable, Iterable
from typing import Any, override

import paho.mqtt
from paho.mqtt.client import PUBACK, Client, MQTTv5

from .publish_filter import DeliveryCallback, PublishFilterSocket

PRIVATE_METHODS = ("_create_socket", "_packet_queue")
PRIVATE_FIELDS = (
    "_inflight_messages",
    "_max_inflight_messages",
    "_out_message_mutex",
    "_out_messages",
)


class PahoClient(Client):
    """A Paho client that receives and acknowledges in batches, and leaves resending to its user."""

    on_delivery: DeliveryCallback
    on_thread_error: Callable[[Exception], object]
    """Called with an exception that ends the network thread."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        absent = [name for name in PRIVATE_METHODS if not hasattr(Client, name)]
        absent += [name for name in PRIVATE_FIELDS if not hasattr(self, name)]
        if absent:
            raise RuntimeError(
                f"paho-mqtt {paho.mqtt.__version__} has no Client.{', Client.'.join(absent)}; "
                "install the version that driftband requires"
            )

    def acknowledge_packets(self, packet_ids: Iterable[int]) -> None:
        """Send one PUBACK per nonzero packet id, in a single write."""
        packets = [b"\x40\x02" + packet_id.to_bytes(2) for packet_id in packet_ids if packet_id]
        if packets:
            self._packet_queue(PUBACK, b"".join(packets), 0, 1)

    def reset_outgoing(self, receive_maximum: int) -> None:
        """Discard unacknowledged messages, and send at most `receive_maximum` at a time.

        Call it from `on_connect`: Paho resends after that returns, and its public setter for the
        limit cannot be used once the broker has announced one.
        """
        with self._out_message_mutex:
            self._out_messages.clear()
            self._inflight_messages = 0
            self._max_inflight_messages = receive_maximum

    @override
    def loop_forever(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().loop_forever(*arguments, **options)
        except Exception as error:
            self.on_thread_error(error)

    def _create_socket(self) -> Any:
        return PublishFilterSocket(
            super()._create_socket(), self.protocol == MQTTv5, self.on_delivery
        )
