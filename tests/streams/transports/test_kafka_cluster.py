"""The broker tool, and workers on a three-node cluster that loses a node."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import broker
import confluent_kafka
import pytest
from confluent_kafka import admin
from kafka_support import create_admin_client, get_topic_config, produce_readings, run_worker
from support import build_readings, require_dependency, wait_until
from workers import read_topic

pytestmark = pytest.mark.servers

FAKE_MAVEN = """#!/bin/sh
for argument; do :; done
mkdir -p "${argument#*=}" && touch "${argument#*=}/kafka.jar" && sleep 1
"""


def test_concurrent_first_runs_both_get_the_jars(tmp_path):
    (tmp_path / "mvn").write_text(FAKE_MAVEN)
    (tmp_path / "mvn").chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(tmp_path),
        "PYTHONPATH": str(Path(broker.__file__).parent),
    }
    command = [sys.executable, "-c", "import broker; broker.get_class_path()"]
    processes = [subprocess.Popen(command, env=environment) for _ in range(2)]
    assert [process.wait(60) for process in processes] == [0, 0]
    assert len(list(tmp_path.glob("driftband/*/kafka.jar"))) == 1


@pytest.fixture(scope="module")
def degraded_cluster(tmp_path_factory):
    """A cluster whose third node is down, and a transaction with a record on that node only."""
    require_dependency(broker.is_available(), f"needs Kafka: {broker.INSTALL_HINT}")
    with broker.Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        client = create_admin_client(cluster)
        topic = admin.NewTopic("unreplicated", 1, replica_assignment=[[3]])
        client.create_topics([topic])["unreplicated"].result()
        options = {"bootstrap.servers": cluster.address, "log_level": 0}
        timeout = {"transactional.id": "open", "transaction.timeout.ms": 600_000}
        producer = confluent_kafka.Producer(options | timeout)
        producer.init_transactions(120)
        producer.begin_transaction()
        producer.produce("unreplicated", b"committed with no leader")
        assert producer.flush(60) == 0
        cluster.brokers[2].process.terminate()
        cluster.brokers[2].process.wait(120)
        client = create_admin_client(cluster)
        wait_until(lambda: len(client.list_topics().brokers) == 2)
        yield cluster, producer


def test_topics_created_with_a_broker_down_get_three_replicas(degraded_cluster, prefix):
    cluster, _ = degraded_cluster

    async def serve():
        async with run_worker(broker=cluster.address, prefix=prefix, partitions=1) as worker:
            produce_readings(cluster, f"{prefix}.readings", build_readings(range(3)))
            await worker.wait_for_output("intervals", 3)

    asyncio.run(serve())
    topics = create_admin_client(cluster).list_topics().topics
    names = [name for name in topics if name.startswith(prefix)]
    assert [len(topics[name].partitions[0].replicas) for name in names] == [3] * 10
    for name in names:
        config = get_topic_config(cluster, name)
        assert config["min.insync.replicas"] == "2"
        assert config["unclean.leader.election.enable"] == "false"


def test_a_commit_reaches_a_partition_that_had_no_leader(degraded_cluster):
    """Fails on a broker that has KAFKA-20734. It restarts the third node, so it comes last."""
    cluster, producer = degraded_cluster
    producer.commit_transaction(120)
    cluster.brokers[2].start()
    messages = wait_until(lambda: list(read_topic(cluster.address, "unreplicated")), 60)
    assert [message.value() for message in messages] == [b"committed with no leader"]
