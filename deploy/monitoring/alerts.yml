# Alert rules for Prometheus. CroupierDown assumes that the scrape job is named "croupier".
groups:
  - name: croupier
    rules:
      - alert: CroupierDown
        expr: up{job="croupier"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "croupier on {{ $labels.instance }} does not respond. Fetches from the node fail, and their stages run again."
      - alert: CroupierDiskUnhealthy
        expr: croupier_disk_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.disk }} on {{ $labels.instance }} is missing, unmounted, hung, read-only or full. Run croupier admin health for the reason."
      - alert: CroupierDiskAlmostFull
        expr: croupier_disk_free_bytes / croupier_disk_size_bytes < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.disk }} on {{ $labels.instance }} is over 90% full. Run croupier admin apps to see which application fills it."
      - alert: CroupierDiskErrors
        expr: increase(croupier_disk_errors_total{kind="io"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Reads from {{ $labels.disk }} on {{ $labels.instance }} fail with I/O errors. The device may be failing."
      - alert: CroupierCorruptBlocks
        expr: increase(croupier_corrupt_blocks_total{cause=~"disk|network"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A block from {{ $labels.instance }} was corrupted ({{ $labels.cause }}). The log names the file."
      - alert: CroupierRequestsRejected
        expr: increase(croupier_rejections_total{reason!~"unsupported|invalid_request"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejects requests ({{ $labels.reason }}), which fails tasks or executors. The log names the application."
      - alert: CroupierHandshakesFailing
        expr: rate(croupier_failed_handshakes_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.instance }} keep failing in authentication or TLS."
      - alert: CroupierSlowReads
        expr: histogram_quantile(0.99, rate(croupier_read_duration_seconds_bucket[5m])) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "1% of the blocks on {{ $labels.instance }} wait over 2.5 s for a disk. Compare the queue depths of its disks."
      - alert: CroupierConnectionsNearLimit
        expr: croupier_connections / croupier_max_connections > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses over 90% of its connections. Raise its limit on open files."
      - alert: CroupierMemoryBudgetExhausted
        expr: rate(croupier_memory_waits_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.instance }} keep waiting for memory. Raise --memory."
      - alert: CroupierStateCorrupt
        expr: croupier_state_damaged_bytes > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} loaded a corrupt state file, and may have lost registrations."
      - alert: CroupierClusterManagerUnreachable
        expr: croupier_cluster_manager_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot query the cluster manager, so the files of ended applications are kept."
