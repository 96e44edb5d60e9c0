global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alerts and the dashboard rely on this job name and on the label embank_cluster.
  - job_name: embank
    static_configs:
      - targets: ["shard-0:9470", "shard-1:9471"]
        labels: {embank_cluster: compose}
