# For shards scraped as the job "embank". The label embank_cluster tells clusters apart.
# Standbys and replicas repeat their leader's tables, so rules on those leave out embank_leader == 0.
groups:
  - name: embank
    rules:
      # One alert for both states, so that a shard that keeps dying as it recovers stays in it.
      - alert: EmbankShardDown
        expr: |
          (up{job="embank"} == 0 or embank_recovering{job="embank"} == 1)
          unless on (embank_cluster) (
            count by (embank_cluster) (embank_leader == 1 unless embank_recovering == 1)
            >= max by (embank_cluster) (embank_shards)
          )
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Shard {{ $labels.instance }} {{ if $value }}is still recovering{{ else }}does not answer{{ end }}, and training waits for it.
          action: "{{ if $value }}Let it finish, since a restart begins again. A lower --snapshot-after shortens recovery.{{ else }}Read its output and start it again, with the same data folder.{{ end }}"

      # A pod that is not running has no address, and so is no target that could be down. A cluster
      # with no target left has no series at all, so only its past shows that it should be there.
      - alert: EmbankShardMissing
        expr: |
          count by (embank_cluster) (up{job="embank"}) < max by (embank_cluster) (embank_shards)
          or (
            count by (embank_cluster) (last_over_time(up{job="embank"}[1d]))
            unless count by (embank_cluster) (up{job="embank"})
          )
          or absent(up{job="embank"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus finds fewer shards than {{ or $labels.embank_cluster "the cluster" }} has, or none.
          action: Look for a pod that is pending, or a shard left out of the scrape configuration. If the cluster was removed on purpose, silence this for a day.

      # It counts leaders, since a shard whose pods are both pending has no series. Without
      # followers, the two alerts above say it all.
      - alert: EmbankNoLeader
        expr: |
          max by (embank_cluster) (embank_shards) - (
            count by (embank_cluster) (embank_shards unless embank_leader == 0 unless embank_recovering == 1)
            or 0 * max by (embank_cluster) (embank_shards)
          ) > 0
          and on (embank_cluster) (embank_term or embank_leader == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No member leads {{ $value }} of the shards of {{ or $labels.embank_cluster "the cluster" }}, and training waits.
          action: Run embank status, and read the members' output, which says what they wait for. Bring back the arbiter or the missing member.

      - alert: EmbankLeaderAlone
        expr: embank_standby_in_sync == 0 and embank_leader == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Leader {{ $labels.instance }} has no standby in sync, so its shard has one copy and cannot fail over.
          action: Start its other member, or let that finish copying. Restart nothing else meanwhile.

      - alert: EmbankFollowerDown
        expr: |
          (up{job="embank"} == 0 or embank_recovering{job="embank"} == 1)
          and on (embank_cluster) (
            count by (embank_cluster) (embank_leader == 1 unless embank_recovering == 1)
            >= max by (embank_cluster) (embank_shards)
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Standby or replica {{ $labels.instance }} {{ if $value }}is still recovering{{ else }}does not answer{{ end }}. Every shard has a leader.
          action: Let a recovery finish. Otherwise read its output, and start it again.

      - alert: EmbankReplicaLagging
        expr: embank_replica_lag_seconds > 5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.instance }} is over 5 s behind its leader, so with the default --max-lag it refuses lookups.
          action: Let a first copy finish. Otherwise check that it reaches its leader, and has as many cores and as fast a disk.

      - alert: EmbankArbiterUnreachable
        expr: embank_arbiter_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Member {{ $labels.instance }} cannot use its arbiter, so its shard will wait if a member fails.
          action: Read its output for the cause, and mend etcd, the API server or the Role. Restart no member meanwhile.

      # Between narrow bounds, as those of Rprop.minibatch, steps rest on a bound by design.
      - alert: EmbankRpropStepsCollapsed
        expr: |
          avg by (embank_cluster, table) (
            embank_rprop_steps_at_min_ratio
            and embank_rprop_max_step_size > 100 * embank_rprop_min_step_size
            and rate(embank_updates_total[5m]) > 0
            unless ignoring (table) embank_leader == 0
          ) > 0.3
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The step sizes of {{ $labels.table }} have shrunk to their minimum, so it has stopped learning.
          action: On mini-batches, replace Rprop with SoftRprop or Adagrad. On the full batch, training has converged.

      # A few huge steps wreck a model long before any reaches the default upper bound of 50.
      # SoftRprop divides its steps by a growing sum, so large ones are healthy. It is left out as
      # the rule that reports steps but no flips.
      - alert: EmbankRpropStepsExploding
        expr: |
          1 - sum by (embank_cluster, table) (rate(embank_rprop_step_size_bucket{le="1.0"}[5m]))
            / sum by (embank_cluster, table) (rate(embank_rprop_step_size_count[5m])) > 0.0002
          and on (embank_cluster, table) embank_rprop_max_step_size > 100 * embank_rprop_min_step_size
          unless on (embank_cluster, table) (
            embank_rprop_steps_at_max_ratio unless embank_rprop_sign_flip_ratio
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Some of Rprop's steps for {{ $labels.table }} have grown past 1.
          action: On mini-batches, use SoftRprop. On the full batch, add weight_decay or lower step_sizes[1].

      # increase() misses what a counter held at its first scrape. So the whole count is taken from
      # a shard that has just started, and from a table that was not there five minutes ago.
      - alert: EmbankPushesRefused
        expr: |
          sum by (embank_cluster, table) (
            increase(embank_pushes_rejected_total[5m]) > 0
            or (embank_pushes_rejected_total and ignoring (table) time() - process_start_time_seconds < 300)
            or (
              (embank_pushes_rejected_total unless embank_pushes_rejected_total offset 5m)
              and ignoring (table) up offset 5m == 1
            )
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: Shards have refused pushes to {{ $labels.table }}.
          action: Read the trainer's error, which names the cause. Check the shards' memory and disks.

      - alert: EmbankSyncStepStalled
        expr: |
          max by (embank_cluster, table) (
            embank_sync_step_wait_seconds unless ignoring (table) embank_leader == 0
          ) > 300
        labels: {severity: critical}
        annotations:
          summary: A step of {{ $labels.table }} has waited over five minutes for a trainer.
          action: Restart the trainer that has stopped, with the same rank. A rank that has finished must call leave() or close its client.

      - alert: EmbankMemoryNearLimit
        expr: embank_memory_used_bytes / embank_memory_limit_bytes > 0.9 unless embank_leader == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Tables take over 90% of the memory limit of shard {{ $labels.instance }}.
          action: Drop unused tables, raise --memory-limit, or move to more shards. Give growing tables max_rows or expire_after.

      # A shard's share is the sum, over the tables that it holds, of their holders' average.
      - alert: EmbankShardsUnbalanced
        expr: |
          max by (embank_cluster) (
            sum without (table) (rate(embank_ids_looked_up_total[5m]))
            > 1.5 * sum without (table) (
              0 * (rate(embank_ids_looked_up_total[5m]) unless embank_table_held == 0)
              + on (embank_cluster, table) group_left ()
              avg by (embank_cluster, table) (
                rate(embank_ids_looked_up_total[5m]) unless embank_table_held == 0
                unless ignoring (table) embank_leader == 0
              )
            )
            unless embank_leader == 0
          ) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One shard looks up over 1.5 times its even share of the ids of the tables that it holds.
          action: Look for one very frequent id, such as a padding id that is not given as padding_idx.

      - alert: EmbankMoveUndecided
        expr: embank_move_phase{phase=~"frozen|sealed"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Shard {{ $labels.instance }} serves nothing until it learns how a move has ended.
          action: Bring old shard 0 back, or let this shard reach it. `embank status` names the fault.

      - alert: EmbankRowFileDamaged
        expr: embank_row_files_damaged > 0
        labels: {severity: critical}
        annotations:
          summary: Shard {{ $labels.instance }} cannot read some rows of table {{ $labels.table }}.
          action: Its output names the file. Replace the disk, and copy from another member or load a checkpoint.

      - alert: EmbankSnapshotsFailing
        expr: |
          increase(embank_snapshot_failures_total[30m]) > 0
          or (embank_snapshot_failures_total > 0 and time() - process_start_time_seconds < 1800)
        labels: {severity: critical}
        annotations:
          summary: Shard {{ $labels.instance }} cannot take a snapshot, so its log keeps growing.
          action: Read its output for the cause, and free or enlarge its disk.
