# Run with `promtool test rules alerts-test.yml`. Each rule is silent at 19 minutes, and fires at 40.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="node",job="croupier"}', values: 1x20 0x40}
    alert_rule_test:
      - {alertname: CroupierDown, eval_time: 19m}
      - alertname: CroupierDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, job: croupier, severity: critical}
            exp_annotations:
              summary: "croupier on node does not respond. Fetches from the node fail, and their stages run again."
  - interval: 1m
    input_series:
      - {series: 'croupier_disk_healthy{instance="node",disk="/mnt/1"}', values: 1x20 0x40}
    alert_rule_test:
      - {alertname: CroupierDiskUnhealthy, eval_time: 19m}
      - alertname: CroupierDiskUnhealthy
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, disk: /mnt/1, severity: critical}
            exp_annotations:
              summary: "/mnt/1 on node is missing, unmounted, hung, read-only or full. Run croupier admin health for the reason."
  - interval: 1m
    input_series:
      - {series: 'croupier_disk_free_bytes{instance="node",disk="/mnt/1"}', values: 11x20 9x40}
      - {series: 'croupier_disk_size_bytes{instance="node",disk="/mnt/1"}', values: 100x61}
    alert_rule_test:
      - {alertname: CroupierDiskAlmostFull, eval_time: 19m}
      - alertname: CroupierDiskAlmostFull
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, disk: /mnt/1, severity: warning}
            exp_annotations:
              summary: "/mnt/1 on node is over 90% full. Run croupier admin apps to see which application fills it."
  - interval: 1m
    input_series:
      - {series: 'croupier_disk_errors_total{instance="node",disk="/mnt/1",kind="io"}', values: 0x30 1x30}
      - {series: 'croupier_disk_errors_total{instance="node",disk="/mnt/1",kind="missing_file"}', values: 0+5x61}
    alert_rule_test:
      - {alertname: CroupierDiskErrors, eval_time: 19m}
      - alertname: CroupierDiskErrors
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, disk: /mnt/1, kind: io, severity: critical}
            exp_annotations:
              summary: "Reads from /mnt/1 on node fail with I/O errors. The device may be failing."
  - interval: 1m
    input_series:
      - {series: 'croupier_corrupt_blocks_total{instance="node",cause="disk"}', values: 0x30 1x30}
      - {series: 'croupier_corrupt_blocks_total{instance="node",cause="checksums_agree"}', values: 0+1x61}
    alert_rule_test:
      - {alertname: CroupierCorruptBlocks, eval_time: 19m}
      - alertname: CroupierCorruptBlocks
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, cause: disk, severity: critical}
            exp_annotations:
              summary: "A block from node was corrupted (disk). The log names the file."
  - interval: 1m
    input_series:
      - {series: 'croupier_rejections_total{instance="node",reason="block_unavailable"}', values: 0x30 4x30}
      - {series: 'croupier_rejections_total{instance="node",reason="unsupported"}', values: 0+9x61}
    alert_rule_test:
      - {alertname: CroupierRequestsRejected, eval_time: 19m}
      - alertname: CroupierRequestsRejected
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, reason: block_unavailable, severity: warning}
            exp_annotations:
              summary: "node rejects requests (block_unavailable), which fails tasks or executors. The log names the application."
  - interval: 1m
    input_series:
      - {series: 'croupier_failed_handshakes_total{instance="node"}', values: 0x5 1x14 2+3x40}
    alert_rule_test:
      - {alertname: CroupierHandshakesFailing, eval_time: 19m}
      - alertname: CroupierHandshakesFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, severity: warning}
            exp_annotations:
              summary: "Clients of node keep failing in authentication or TLS."
  - interval: 1m
    input_series:
      - {series: 'croupier_read_duration_seconds_bucket{instance="node",le="2.5"}', values: 0+100x20 2090+90x40}
      - {series: 'croupier_read_duration_seconds_bucket{instance="node",le="5.0"}', values: 0+100x61}
      - {series: 'croupier_read_duration_seconds_bucket{instance="node",le="+Inf"}', values: 0+100x61}
    alert_rule_test:
      - {alertname: CroupierSlowReads, eval_time: 19m}
      - alertname: CroupierSlowReads
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, severity: warning}
            exp_annotations:
              summary: "1% of the blocks on node wait over 2.5 s for a disk. Compare the queue depths of its disks."
  - interval: 1m
    input_series:
      - {series: 'croupier_connections{instance="node"}', values: 890x20 910x40}
      - {series: 'croupier_max_connections{instance="node"}', values: 1000x61}
    alert_rule_test:
      - {alertname: CroupierConnectionsNearLimit, eval_time: 19m}
      - alertname: CroupierConnectionsNearLimit
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, severity: warning}
            exp_annotations:
              summary: "node uses over 90% of its connections. Raise its limit on open files."
  - interval: 1m
    input_series:
      - {series: 'croupier_memory_waits_total{instance="node"}', values: 0x5 50x9 51+7x45}
    alert_rule_test:
      - {alertname: CroupierMemoryBudgetExhausted, eval_time: 19m}
      - alertname: CroupierMemoryBudgetExhausted
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, severity: warning}
            exp_annotations:
              summary: "Requests on node keep waiting for memory. Raise --memory."
  - interval: 1m
    input_series:
      - {series: 'croupier_state_damaged_bytes{instance="node"}', values: 0x20 64x40}
    alert_rule_test:
      - {alertname: CroupierStateCorrupt, eval_time: 19m}
      - alertname: CroupierStateCorrupt
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, severity: warning}
            exp_annotations:
              summary: "node loaded a corrupt state file, and may have lost registrations."
  - interval: 1m
    input_series:
      - {series: 'croupier_cluster_manager_up{instance="node"}', values: 1x5 0x3 1x10 0x40}
    alert_rule_test:
      - {alertname: CroupierClusterManagerUnreachable, eval_time: 19m}
      - alertname: CroupierClusterManagerUnreachable
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: node, severity: warning}
            exp_annotations:
              summary: "node cannot query the cluster manager, so the files of ended applications are kept."
