# For `promtool test rules`. Each case has series that must alert beside series that must not.
rule_files: [../../deploy/chart/files/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a shard that is down for a minute, and not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="embank", instance="down"}', values: 1 0x5}
      - {series: 'up{job="embank", instance="restarts"}', values: 1 1 1 0 1}
      - {series: 'up{job="other", instance="foreign"}', values: 0x5}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{alertname="EmbankShardDown", instance="down"}', value: 1}]

  - name: a long recovery and a shard that keeps dying in one, but not a short recovery
    interval: 1m
    input_series:
      - {series: 'up{job="embank", instance="slow"}', values: 1x5}
      - {series: 'embank_recovering{job="embank", instance="slow"}', values: 0 1x4}
      - {series: 'up{job="embank", instance="dies"}', values: 1 0 1 0 1}
      - {series: 'embank_recovering{job="embank", instance="dies"}', values: 0 stale 1 stale 1}
      - {series: 'up{job="embank", instance="quick"}', values: 1x5}
      - {series: 'embank_recovering{job="embank", instance="quick"}', values: 0 0 0 1 0}
    alert_rule_test:
      - alertname: EmbankShardDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: embank, instance: slow, severity: critical}
            exp_annotations:
              summary: Shard slow is still recovering, and training waits for it.
              action: Let it finish, since a restart begins again. A lower --snapshot-after shortens recovery.
          - exp_labels: {job: embank, instance: dies, severity: critical}
            exp_annotations:
              summary: Shard dies does not answer, and training waits for it.
              action: Read its output and start it again, with the same data folder.

  - name: for a day, a cluster that has vanished whole, but not one whose targets were renamed
    interval: 1m
    input_series:
      - {series: 'up{job="embank", embank_cluster="gone", instance="0"}', values: 1x5 stale}
      - {series: 'up{job="embank", embank_cluster="gone", instance="1"}', values: 1x5 stale}
      - {series: 'embank_shards{embank_cluster="gone", instance="0"}', values: 2x5 stale}
      - {series: 'up{job="embank", embank_cluster="moved", instance="old"}', values: 1x5 stale}
      - {series: 'up{job="embank", embank_cluster="moved", instance="new"}', values: _x7 1x1500}
      - {series: 'up{job="other", embank_cluster="foreign"}', values: 1x5 stale}
    promql_expr_test:
      - expr: count by (embank_cluster) (ALERTS{alertname="EmbankShardMissing", alertstate="firing"})
        eval_time: 9m
        exp_samples: [{labels: '{embank_cluster="gone"}', value: 1}]
      - expr: count by (embank_cluster) (ALERTS{alertname="EmbankShardMissing", alertstate="firing"})
        eval_time: 23h
        exp_samples: [{labels: '{embank_cluster="gone"}', value: 1}]
      - expr: ALERTS
        eval_time: 25h
        exp_samples: []

  - name: a shard that is no target
    interval: 1m
    input_series:
      - {series: 'up{job="embank", embank_cluster="part"}', values: 1x5}
      - {series: 'embank_shards{embank_cluster="part"}', values: 2x5}
      - {series: 'up{job="embank", embank_cluster="whole"}', values: 1x5}
      - {series: 'embank_shards{embank_cluster="whole"}', values: 1x5}
    promql_expr_test:
      - expr: count by (embank_cluster) (ALERTS{alertname="EmbankShardMissing", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{embank_cluster="part"}', value: 1}]
      - expr: count(ALERTS{alertname="EmbankShardMissing", alertstate="firing", job="embank"})
        eval_time: 15m # No target is left.
        exp_samples: [{labels: "{}", value: 1}]

  - name: collapsed steps, but not between narrow bounds or after training
    interval: 1m
    input_series:
      - {series: 'embank_rprop_steps_at_min_ratio{table="collapsed"}', values: 0.5x9}
      - {series: 'embank_rprop_min_step_size{table="collapsed"}', values: 0.000001x9}
      - {series: 'embank_rprop_max_step_size{table="collapsed"}', values: 50x9}
      - {series: 'embank_updates_total{table="collapsed"}', values: 0+9x9}
      - {series: 'embank_rprop_steps_at_min_ratio{table="minibatch"}', values: 0.7x9}
      - {series: 'embank_rprop_min_step_size{table="minibatch"}', values: 0.003x9}
      - {series: 'embank_rprop_max_step_size{table="minibatch"}', values: 0.01x9}
      - {series: 'embank_updates_total{table="minibatch"}', values: 0+9x9}
      - {series: 'embank_rprop_steps_at_min_ratio{table="finished"}', values: 0.5x9}
      - {series: 'embank_rprop_min_step_size{table="finished"}', values: 0.000001x9}
      - {series: 'embank_rprop_max_step_size{table="finished"}', values: 50x9}
      - {series: 'embank_updates_total{table="finished"}', values: 9x9}
    promql_expr_test:
      - expr: count by (table) (ALERTS{alertname="EmbankRpropStepsCollapsed", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{table="collapsed"}', value: 1}]

  - name: exploding steps, but not large ones that were asked for, or SoftRprop's
    interval: 1m
    input_series:
      - {series: 'embank_rprop_step_size_bucket{table="exploding", le="1.0"}', values: 0+995x9}
      - {series: 'embank_rprop_step_size_count{table="exploding"}', values: 0+1000x9}
      - {series: 'embank_rprop_min_step_size{table="exploding"}', values: 0.000001x9}
      - {series: 'embank_rprop_max_step_size{table="exploding"}', values: 50x9}
      - {series: 'embank_rprop_steps_at_max_ratio{table="exploding"}', values: 0x9}
      - {series: 'embank_rprop_sign_flip_ratio{table="exploding"}', values: 0x9}
      - {series: 'embank_rprop_step_size_bucket{table="soft", le="1.0"}', values: 0+995x9}
      - {series: 'embank_rprop_step_size_count{table="soft"}', values: 0+1000x9}
      - {series: 'embank_rprop_min_step_size{table="soft"}', values: 0.000001x9}
      - {series: 'embank_rprop_max_step_size{table="soft"}', values: 50x9}
      - {series: 'embank_rprop_steps_at_max_ratio{table="soft"}', values: 0x9}
      - {series: 'embank_rprop_step_size_bucket{table="healthy", le="1.0"}', values: 0+99999x9}
      - {series: 'embank_rprop_step_size_count{table="healthy"}', values: 0+100000x9}
      - {series: 'embank_rprop_min_step_size{table="healthy"}', values: 0.000001x9}
      - {series: 'embank_rprop_max_step_size{table="healthy"}', values: 50x9}
      - {series: 'embank_rprop_step_size_bucket{table="minibatch", le="1.0"}', values: 0x9}
      - {series: 'embank_rprop_step_size_count{table="minibatch"}', values: 0+1000x9}
      - {series: 'embank_rprop_min_step_size{table="minibatch"}', values: 3x9}
      - {series: 'embank_rprop_max_step_size{table="minibatch"}', values: 10x9}
    promql_expr_test:
      - expr: count by (table) (ALERTS{alertname="EmbankRpropStepsExploding", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{table="exploding"}', value: 1}]

  - name: a push refused lately
    interval: 1m
    input_series:
      - {series: 'embank_pushes_rejected_total{table="lately"}', values: 0x7 1x2}
      - {series: 'embank_pushes_rejected_total{table="long ago"}', values: 0 1x9}
    promql_expr_test:
      - expr: count by (table) (ALERTS{alertname="EmbankPushesRefused", alertstate="firing"})
        eval_time: 9m
        exp_samples: [{labels: '{table="lately"}', value: 1}]

  - name: a push refused before its table was first scraped, but not an old one seen late
    interval: 1m
    input_series:
      - {series: 'up{instance="a"}', values: 1x20}
      - {series: 'process_start_time_seconds{instance="a"}', values: 0x20}
      - {series: 'embank_pushes_rejected_total{instance="a", table="new"}', values: _x10 1x10}
      - {series: 'embank_pushes_rejected_total{instance="a", table="new and sound"}', values: _x10 0x10}
      - {series: 'up{instance="b"}', values: 0x9 1x10}
      - {series: 'process_start_time_seconds{instance="b"}', values: _x10 570x10}
      - {series: 'embank_pushes_rejected_total{instance="b", table="restarted"}', values: _x10 1x10}
      - {series: 'up{instance="c"}', values: 0x9 1x10}
      - {series: 'process_start_time_seconds{instance="c"}', values: _x10 0x10}
      - {series: 'embank_pushes_rejected_total{instance="c", table="seen late"}', values: _x10 1x10}
    promql_expr_test:
      - expr: count by (table) (ALERTS{alertname="EmbankPushesRefused", alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{table="new"}', value: 1}
          - {labels: '{table="restarted"}', value: 1}
      - expr: ALERTS{alertname="EmbankPushesRefused"}
        eval_time: 17m
        exp_samples: []

  - name: a stalled step, but not slow ones
    interval: 1m
    input_series:
      - {series: 'embank_sync_step_wait_seconds{table="stalled"}', values: 0+60x9}
      - {series: 'embank_sync_step_wait_seconds{table="slow"}', values: 90x9}
    promql_expr_test:
      - expr: count by (table) (ALERTS{alertname="EmbankSyncStepStalled", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{table="stalled"}', value: 1}]

  - name: memory near its limit
    interval: 1m
    input_series:
      - {series: 'embank_memory_used_bytes{instance="full"}', values: 95x9}
      - {series: 'embank_memory_limit_bytes{instance="full"}', values: 100x9}
      - {series: 'embank_memory_used_bytes{instance="roomy"}', values: 85x9}
      - {series: 'embank_memory_limit_bytes{instance="roomy"}', values: 100x9}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="EmbankMemoryNearLimit", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{instance="full"}', value: 1}]

  - name: unbalanced shards, unless they are nearly idle
    interval: 1m
    input_series:
      - {series: 'embank_ids_looked_up_total{embank_cluster="skewed", instance="0"}', values: 0+900000x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="skewed", instance="1"}', values: 0+100000x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="even", instance="0"}', values: 0+600000x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="even", instance="1"}', values: 0+400000x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="idle", instance="0"}', values: 0+9x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="idle", instance="1"}', values: 0+1x20}
    promql_expr_test:
      - expr: count by (embank_cluster) (ALERTS{alertname="EmbankShardsUnbalanced", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{embank_cluster="skewed"}', value: 1}]

  - name: imbalance among the shards that hold a table, but not a table that only some hold
    interval: 1m
    input_series:
      - {series: 'embank_ids_looked_up_total{embank_cluster="placed", instance="0", table="one"}', values: 0+900000x20}
      - {series: 'embank_table_held{embank_cluster="placed", instance="0", table="one"}', values: 1x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="placed", instance="1", table="one"}', values: 0+0x20}
      - {series: 'embank_table_held{embank_cluster="placed", instance="1", table="one"}', values: 0x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="placed", instance="2", table="one"}', values: 0+0x20}
      - {series: 'embank_table_held{embank_cluster="placed", instance="2", table="one"}', values: 0x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="placed", instance="0", table="all"}', values: 0+100000x20}
      - {series: 'embank_table_held{embank_cluster="placed", instance="0", table="all"}', values: 1x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="placed", instance="1", table="all"}', values: 0+100000x20}
      - {series: 'embank_table_held{embank_cluster="placed", instance="1", table="all"}', values: 1x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="placed", instance="2", table="all"}', values: 0+100000x20}
      - {series: 'embank_table_held{embank_cluster="placed", instance="2", table="all"}', values: 1x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="within", instance="0", table="two"}', values: 0+900000x20}
      - {series: 'embank_table_held{embank_cluster="within", instance="0", table="two"}', values: 1x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="within", instance="1", table="two"}', values: 0+100000x20}
      - {series: 'embank_table_held{embank_cluster="within", instance="1", table="two"}', values: 1x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="within", instance="2", table="two"}', values: 0+0x20}
      - {series: 'embank_table_held{embank_cluster="within", instance="2", table="two"}', values: 0x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="beside", instance="0", table="one"}', values: 0+900000x20}
      - {series: 'embank_table_held{embank_cluster="beside", instance="0", table="one"}', values: 1x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="beside", instance="1", table="one"}', values: 0+0x20}
      - {series: 'embank_table_held{embank_cluster="beside", instance="1", table="one"}', values: 0x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="beside", instance="2", table="one"}', values: 0+0x20}
      - {series: 'embank_table_held{embank_cluster="beside", instance="2", table="one"}', values: 0x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="beside", instance="0", table="all"}', values: 0+100000x20}
      - {series: 'embank_table_held{embank_cluster="beside", instance="0", table="all"}', values: 1x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="beside", instance="1", table="all"}', values: 0+900000x20}
      - {series: 'embank_table_held{embank_cluster="beside", instance="1", table="all"}', values: 1x20}
      - {series: 'embank_ids_looked_up_total{embank_cluster="beside", instance="2", table="all"}', values: 0+100000x20}
      - {series: 'embank_table_held{embank_cluster="beside", instance="2", table="all"}', values: 1x20}
    promql_expr_test:
      - expr: count by (embank_cluster) (ALERTS{alertname="EmbankShardsUnbalanced", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{embank_cluster="within"}', value: 1}
          - {labels: '{embank_cluster="beside"}', value: 1}

  - name: snapshots that fail
    interval: 1m
    input_series:
      - {series: 'embank_snapshot_failures_total{instance="failing"}', values: 0+1x5}
      - {series: 'embank_snapshot_failures_total{instance="mended"}', values: 3x5}
      - {series: 'process_start_time_seconds{instance="mended"}', values: -3600x5}
      - {series: 'embank_snapshot_failures_total{instance="at its start"}', values: _x2 1x3}
      - {series: 'process_start_time_seconds{instance="at its start"}', values: _x2 100x3}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="EmbankSnapshotsFailing", alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{instance="failing"}', value: 1}
          - {labels: '{instance="at its start"}', value: 1}

  - name: a move that stays undecided, but not a pause or a long copy
    interval: 1m
    input_series:
      - {series: 'embank_move_phase{instance="frozen", phase="frozen"}', values: 1x5}
      - {series: 'embank_move_phase{instance="sealed", phase="sealed"}', values: 1x5}
      - {series: 'embank_move_phase{instance="paused", phase="frozen"}', values: 0x4 1}
      - {series: 'embank_move_phase{instance="copying", phase="copying"}', values: 1x5}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="EmbankMoveUndecided", alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{instance="frozen"}', value: 1}
          - {labels: '{instance="sealed"}', value: 1}

  - name: a damaged row file
    interval: 1m
    input_series:
      - {series: 'embank_row_files_damaged{instance="a", table="damaged"}', values: 0 0 1}
      - {series: 'embank_row_files_damaged{instance="a", table="sound"}', values: 0x2}
    promql_expr_test:
      - expr: count by (table) (ALERTS{alertname="EmbankRowFileDamaged", alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - {labels: '{table="damaged"}', value: 1}

  - name: a shard without a leader, but not a failover, or a shard without followers
    interval: 1m
    input_series:
      - {series: 'embank_shards{job="embank", embank_cluster="waits", instance="a"}', values: 2x9}
      - {series: 'embank_leader{job="embank", embank_cluster="waits", instance="a"}', values: 1x9}
      - {series: 'embank_term{job="embank", embank_cluster="waits", instance="a"}', values: 1x9}
      - {series: 'embank_shards{job="embank", embank_cluster="waits", instance="b"}', values: 2x9}
      - {series: 'embank_leader{job="embank", embank_cluster="waits", instance="b"}', values: 0x9}
      - {series: 'embank_term{job="embank", embank_cluster="waits", instance="b"}', values: 1x9}
      - {series: 'embank_shards{job="embank", embank_cluster="gone", instance="replica"}', values: 1x9}
      - {series: 'embank_leader{job="embank", embank_cluster="gone", instance="replica"}', values: 0x9}
      - {series: 'embank_shards{job="embank", embank_cluster="pending", instance="a"}', values: 2x9}
      - {series: 'embank_leader{job="embank", embank_cluster="pending", instance="a"}', values: 1x9}
      - {series: 'embank_term{job="embank", embank_cluster="pending", instance="a"}', values: 1x9}
      - {series: 'embank_shards{job="embank", embank_cluster="failover", instance="b"}', values: 1x9}
      - {series: 'embank_leader{job="embank", embank_cluster="failover", instance="b"}', values: 1 1 1 1 1 0 1x3}
      - {series: 'embank_term{job="embank", embank_cluster="failover", instance="b"}', values: 1x9}
      - {series: 'embank_shards{job="embank", embank_cluster="plain", instance="a"}', values: 2x9}
      - {series: 'embank_leader{job="embank", embank_cluster="plain", instance="a"}', values: 1x9}
    promql_expr_test:
      - expr: count by (embank_cluster) (ALERTS{alertname="EmbankNoLeader", alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{embank_cluster="waits"}', value: 1}
          - {labels: '{embank_cluster="gone"}', value: 1}
          - {labels: '{embank_cluster="pending"}', value: 1}

  - name: a process that is down is a follower only while every shard has a leader
    interval: 1m
    input_series:
      - {series: 'up{job="embank", embank_cluster="led", instance="leader"}', values: 1x9}
      - {series: 'embank_shards{job="embank", embank_cluster="led", instance="leader"}', values: 1x9}
      - {series: 'embank_leader{job="embank", embank_cluster="led", instance="leader"}', values: 1x9}
      - {series: 'up{job="embank", embank_cluster="led", instance="standby"}', values: 0x9}
      - {series: 'up{job="embank", embank_cluster="plain", instance="first"}', values: 1x9}
      - {series: 'embank_shards{job="embank", embank_cluster="plain", instance="first"}', values: 2x9}
      - {series: 'embank_leader{job="embank", embank_cluster="plain", instance="first"}', values: 1x9}
      - {series: 'up{job="embank", embank_cluster="plain", instance="recovers"}', values: 1x9}
      - {series: 'embank_shards{job="embank", embank_cluster="plain", instance="recovers"}', values: 2x9}
      - {series: 'embank_leader{job="embank", embank_cluster="plain", instance="recovers"}', values: 1x9}
      - {series: 'embank_recovering{job="embank", embank_cluster="plain", instance="recovers"}', values: 1x9}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="EmbankFollowerDown", instance="standby"}', value: 1}
          - {labels: '{alertname="EmbankShardDown", instance="recovers"}', value: 1}

  - name: a lone leader once, a lagging replica and an arbiter out of reach, but not short spells
    interval: 1m
    input_series:
      - {series: 'embank_leader{job="embank", embank_cluster="c", instance="alone"}', values: 1x9}
      - {series: 'embank_standby_in_sync{job="embank", embank_cluster="c", instance="alone"}', values: 0x9}
      - {series: 'embank_arbiter_up{job="embank", embank_cluster="c", instance="alone"}', values: 1x9}
      - {series: 'embank_leader{job="embank", embank_cluster="c", instance="copying"}', values: 0x9}
      - {series: 'embank_standby_in_sync{job="embank", embank_cluster="c", instance="copying"}', values: 0x9}
      - {series: 'embank_arbiter_up{job="embank", embank_cluster="c", instance="copying"}', values: 0x9}
      - {series: 'embank_leader{job="embank", embank_cluster="c", instance="blip"}', values: 1x9}
      - {series: 'embank_standby_in_sync{job="embank", embank_cluster="c", instance="blip"}', values: 1 1 1 1 0 0 1}
      - {series: 'embank_arbiter_up{job="embank", embank_cluster="c", instance="blip"}', values: 1 1 1 1 0 0 1}
      - {series: 'embank_replica_lag_seconds{job="embank", embank_cluster="c", instance="behind"}', values: 0+9x9}
      - {series: 'embank_replica_lag_seconds{job="embank", embank_cluster="c", instance="empty"}', values: Inf Inf Inf Inf Inf Inf}
      - {series: 'embank_replica_lag_seconds{job="embank", embank_cluster="c", instance="current"}', values: 0.2x9}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing", instance!=""})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="EmbankLeaderAlone", instance="alone"}', value: 1}
          - {labels: '{alertname="EmbankArbiterUnreachable", instance="copying"}', value: 1}
          - {labels: '{alertname="EmbankReplicaLagging", instance="behind"}', value: 1}
          - {labels: '{alertname="EmbankReplicaLagging", instance="empty"}', value: 1}

  - name: idle, busy and stale followers do not count as shards
    interval: 1m
    input_series:
      - {series: 'embank_leader{instance="leader"}', values: 1x20}
      - {series: 'embank_ids_looked_up_total{instance="leader", table="t"}', values: 0+900000x20}
      - {series: 'embank_sync_step_wait_seconds{instance="leader", table="t"}', values: 0x20}
      - {series: 'embank_memory_used_bytes{instance="leader"}', values: 95x20}
      - {series: 'embank_memory_limit_bytes{instance="leader"}', values: 100x20}
      - {series: 'embank_leader{instance="standby"}', values: 0x20}
      - {series: 'embank_ids_looked_up_total{instance="standby", table="t"}', values: 0x20}
      - {series: 'embank_sync_step_wait_seconds{instance="standby", table="t"}', values: 0+60x20}
      - {series: 'embank_memory_used_bytes{instance="standby"}', values: 95x20}
      - {series: 'embank_memory_limit_bytes{instance="standby"}', values: 100x20}
      - {series: 'embank_leader{instance="replica"}', values: 0x20}
      - {series: 'embank_ids_looked_up_total{instance="replica", table="t"}', values: 0+9000000x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing", alertname!="EmbankShardMissing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="EmbankMemoryNearLimit", instance="leader"}', value: 1}]
