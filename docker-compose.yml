# Kafka, two workers and the sample feed. For more workers: docker compose up --scale worker=4
# The dashboard's link, with its token: docker compose logs sample | grep token=
name: driftband

x-driftband: &driftband
  build: .
  environment: &environment
    DRIFTBAND_BROKER: kafka:19092
  depends_on:
    kafka:
      condition: service_healthy
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8642/readyz')"]
    interval: 10s
    start_period: 2m
  restart: on-failure

services:
  kafka:
    image: apache/kafka:4.2.2  # 4.3.0 to 4.4.0 can leave transactions hanging (KAFKA-20734)
    ports:
      - 127.0.0.1:9092:9092
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: /opt/kafka/bin/kafka-broker-api-versions.sh --bootstrap-server localhost:19092
      interval: 5s
      timeout: 20s
      retries: 20

  worker:
    <<: *driftband
    command: serve
    deploy:
      replicas: 2

  # A worker too, which sends the sample feed and shows the whole fleet. A published port reaches
  # it from outside its own loopback, so it needs a token: DRIFTBAND_TOKEN, or else a random one.
  sample:
    <<: *driftband
    ports:
      - 127.0.0.1:8642:8642
    environment:
      <<: *environment
      DRIFTBAND_TOKEN: ${DRIFTBAND_TOKEN:-}
    entrypoint: [sh, -ec]
    command:
      - |
        if [ -z "$$DRIFTBAND_TOKEN" ]; then
          export DRIFTBAND_TOKEN=$$(python -c 'import secrets; print(secrets.token_hex(16))')
          echo "Open http://127.0.0.1:8642/#token=$$DRIFTBAND_TOKEN"
        fi
        exec driftband demo --host 0.0.0.0

volumes:
  kafka:
