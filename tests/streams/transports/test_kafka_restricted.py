"""Workers on one broker with TLS, SASL, ACLs, a topic policy and no transaction verification."""

import subprocess

import broker
import pytest
from aiokafka.producer.transaction_manager import TransactionManager
from confluent_kafka import admin
from kafka_support import (
    create_admin_client,
    create_topic,
    get_topic_config,
    produce_readings,
    serve_until,
)
from service_support import generate_random_walks, run_service
from support import build_readings, require_dependency, run_driftband, wait_until
from workers import read_topic

pytestmark = pytest.mark.servers

PASSWORD = "right-secret"
TOPIC_POLICY = """
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

public class ManagedPolicy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        for (String key : request.configs().keySet()) {
            if (request.topic().startsWith("no-segments") && key.startsWith("segment.")
                    || request.topic().startsWith("policy-only") && !key.equals("cleanup.policy")) {
                throw new PolicyViolationException(key + " cannot be set");
            }
        }
    }

    public void configure(Map<String, ?> configs) {}

    public void close() {}
}
"""


@pytest.fixture(scope="module")
def restricted(tmp_path_factory):
    """Its plaintext listener is the superuser's. `secure_settings` has what the other needs."""
    require_dependency(broker.is_available(), f"needs Kafka: {broker.INSTALL_HINT}")
    directory = tmp_path_factory.mktemp("restricted")
    secure = f"127.0.0.1:{broker.find_free_port()}"
    key, cert, source = (directory / name for name in ("key", "cert", "ManagedPolicy.java"))
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    names = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    (directory / "both.pem").write_text(key.read_text() + cert.read_text())
    source.write_text(TOPIC_POLICY)
    javac = ["javac", "-cp", broker.get_class_path(), "-d", directory / "plugins", source]
    subprocess.run(javac, check=True)
    login = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    overrides = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": directory / "both.pem",
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": login,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "create.topic.policy.class.name": "ManagedPolicy",
        "transaction.partition.verification.enable": "false",
    }
    with broker.Broker(directory, secure=f"SASL_SSL://{secure}", **overrides) as server:
        server.secure_settings = {"broker": secure, "kafka_ca": cert}
        yield server


@pytest.fixture
def user_settings(restricted, prefix):
    """The settings of a new SASL user, named like the prefix, who has no ACLs."""
    client = create_admin_client(restricted)
    scram = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 4096)
    user = admin.UserScramCredentialUpsertion(prefix, scram, PASSWORD.encode())
    client.alter_user_scram_credentials([user])[prefix].result()
    credentials = {"kafka_username": prefix, "kafka_password": PASSWORD}
    return restricted.secure_settings | credentials | {"prefix": prefix, "partitions": 1}


def grant_acls(kafka, prefix, **operations_by_resource):
    """Allow the user named `prefix` these operations on all names that start with it."""
    client = create_admin_client(kafka)
    principal = f"User:{prefix}"
    bindings = [
        admin.AclBinding(resource, prefix, "prefixed", principal, "*", operation, "allow")
        for resource, operations in operations_by_resource.items()
        for operation in operations.split()
    ]
    for future in client.create_acls(bindings).values():
        future.result()
    query = admin.AclBindingFilter("any", None, "any", principal, None, "any", "any")
    wait_until(lambda: set(bindings) <= set(client.describe_acls(query).result()))


def test_a_wrong_password_or_certificate_is_named_and_the_password_is_not_shown(user_settings):
    flags = ["--broker", user_settings["broker"], "--kafka-ca", user_settings["kafka_ca"]]
    flags += ["--kafka-username", user_settings["prefix"], "--kafka-password", "wrong-secret"]
    result = run_driftband("serve", *flags, check=False)
    assert result.returncode == 1
    assert "Authentication failed" in result.stderr
    assert "secret" not in result.stderr
    with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        run_service(**user_settings | {"kafka_ca": None, "kafka_tls": True})


def test_each_missing_acl_is_reported_and_the_documented_ones_suffice(
    restricted, prefix, user_settings, caplog
):
    for message, next_grant in [
        (f"cannot create the topic {prefix}.readings", {"topic": "create read"}),
        (f"group is denied.*{prefix}", {"group": "read"}),
        (f"transactional id is denied.*{prefix}-0", {"transactional_id": "write"}),
        (f"topic is denied.*{prefix}.journal", {"topic": "write"}),
    ]:
        with pytest.raises(OSError, match=message):
            serve_until("intervals", 0, **user_settings)
        grant_acls(restricted, prefix, **next_grant)
    assert "grant the DescribeConfigs ACL" in caplog.text
    caplog.clear()
    grant_acls(restricted, prefix, topic="describe_configs")
    assert len(run_service(generate_random_walks(2, 5), **user_settings)["intervals"]) == 10
    assert "DescribeConfigs" not in caplog.text


@pytest.mark.parametrize(
    ("prefix", "extra_config"),
    [("no-segments", {"unclean.leader.election.enable": "false"}), ("policy-only", {})],
)
def test_topics_are_created_without_the_settings_that_the_broker_rejects(
    restricted, prefix, extra_config, caplog
):
    create_topic(restricted, f"{prefix}.readings")
    produce_readings(restricted, f"{prefix}.readings", build_readings([1]))
    serve_until("intervals", 1, broker=restricted.address, prefix=prefix)
    config = get_topic_config(restricted, f"{prefix}.journal")
    assert config == {"cleanup.policy": "compact"} | extra_config
    assert "segment.bytes" in caplog.text


def test_a_hanging_transaction_stops_the_worker_and_stays_undecided(
    restricted, prefix, monkeypatch, caplog
):
    """The markers are skipped here because the coordinator is not told of the output topics."""

    def add_state_topics_only(self, partition, add=TransactionManager.maybe_add_partition_to_txn):
        if partition.topic.endswith((".journal", ".checkpoints")):
            add(self, partition)

    settings = {"broker": restricted.address, "prefix": prefix}
    create_topic(restricted, f"{prefix}.readings", **{"unclean.leader.election.enable": "true"})
    with monkeypatch.context() as patch:
        patch.setattr(TransactionManager, "maybe_add_partition_to_txn", add_state_topics_only)
        run_service(build_readings(range(4)), **settings)
    expected = rf"{prefix}\.intervals \(partition 0, start offset 0\).*KAFKA-20734.*find-hanging"
    with pytest.raises(OSError, match=expected):
        run_service(**settings)
    assert not list(read_topic(restricted.address, f"{prefix}.intervals"))
    assert f"{prefix}.readings has unclean.leader.election.enable=true" in caplog.text
