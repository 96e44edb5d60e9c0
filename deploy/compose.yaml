# Two shards, Prometheus and Grafana, all published on this machine's loopback address alone.
#   export EMBANK_TOKEN=$(openssl rand -hex 32) EMBANK_ADDRESSES=127.0.0.1:7070,127.0.0.1:7071
#   docker compose -f deploy/compose.yaml up --build --wait
name: embank

x-shard: &shard
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  stop_grace_period: 2m # To answer the calls in progress and take a snapshot.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  secrets: [token]
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import grpc, os
        from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as rpc
        address = os.environ["EMBANK_LISTEN"].replace("0.0.0.0", "127.0.0.1")
        channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        answer = rpc.HealthStub(channel).Check(pb.HealthCheckRequest(), timeout=5)
        raise SystemExit(answer.status != answer.SERVING)
    interval: 10s
    timeout: 10s
    start_period: 30m # A shard is not healthy until it has recovered its tables.

x-flags: &flags
  EMBANK_SHARDS: "2"
  EMBANK_DATA_DIR: /data/shard
  EMBANK_TOKEN_FILE: /run/secrets/token
  # The two share one machine, of 8 GiB or more: see "Memory" in docs/operations.md.
  EMBANK_MEMORY_LIMIT: 40%
  EMBANK_MAX_BYTES_IN_FLIGHT: 128MiB

services:
  # Ports are the same inside and outside, so that `embank top` finds each shard's metrics.
  shard-0:
    <<: *shard
    environment:
      <<: *flags
      EMBANK_SHARD: "0"
      EMBANK_LISTEN: 0.0.0.0:7070
      EMBANK_METRICS_LISTEN: 0.0.0.0:9470
    ports: ["127.0.0.1:7070:7070", "127.0.0.1:9470:9470"]
    volumes: ["shard-0:/data"]

  shard-1:
    <<: *shard
    environment:
      <<: *flags
      EMBANK_SHARD: "1"
      EMBANK_LISTEN: 0.0.0.0:7071
      EMBANK_METRICS_LISTEN: 0.0.0.0:9471
    ports: ["127.0.0.1:7071:7071", "127.0.0.1:9471:9471"]
    volumes: ["shard-1:/data"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./chart/files/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/embank.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./compose/grafana-datasource.yml:/etc/grafana/provisioning/datasources/embank.yml:ro
      - ./compose/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/embank.yml:ro
      - ./chart/files/dashboard.json:/etc/grafana/dashboards/embank.json:ro

secrets:
  token:
    environment: EMBANK_TOKEN

volumes:
  shard-0:
  shard-1:
  prometheus:
