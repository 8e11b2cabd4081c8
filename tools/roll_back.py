"""Undoes the last state migration on Kafka, so that the previous release can run again.

    python tools/roll_back.py broker=HOST:PORT [prefix=PREFIX] [SETTING=VALUE ...]

Stop all workers first. The settings are those of `driftband serve` for Kafka, by their config-file
names. The password is read from DRIFTBAND_KAFKA_PASSWORD.
"""

import argparse
import asyncio
import os
import sys

from driftband.streams.transports.kafka.rollback import roll_back_state
from driftband.streams.transports.kafka.settings import KafkaSettings


def main() -> None:
    """Roll back the state that the command line names."""
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("settings", nargs="+", metavar="SETTING=VALUE")
    values = dict(pair.partition("=")[::2] for pair in parser.parse_args().settings)
    if "broker" not in values:
        parser.error("broker=HOST:PORT is required")
    password = {"kafka_password": os.environ.get("DRIFTBAND_KAFKA_PASSWORD")}
    try:
        partitions = asyncio.run(roll_back_state(KafkaSettings.model_validate(password | values)))
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    print(f"Rolled back partitions {partitions}. Start the previous release now.")


if __name__ == "__main__":
    main()
