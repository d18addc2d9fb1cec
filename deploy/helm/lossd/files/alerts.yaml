# Prometheus rules for a scrape job named lossd. The chart puts its own job's name in the selectors.
groups:
  - name: lossd
    rules:
      - alert: LossdAbsent
        expr: absent(up{job="lossd"})
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Prometheus finds no server of {{ $labels.job }}. See whether any is running.

      - alert: LossdDown
        expr: up{job="lossd"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} does not answer. See its log, and that port 9090 is open to Prometheus.'

      # The server exits soon after, so one sample must do.
      - alert: LossdDeviceFailed
        expr: min_over_time(lossd_device_healthy{job="lossd"}[15m]) == 0
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.device }} of {{ $labels.instance }} has failed. Check the GPU and its driver.'

      # Without a --data_dir, only Prometheus remembers which GPUs a server had.
      - alert: LossdDeviceMissing
        expr: |
          count by (job, instance, device) (
            lossd_device_missing{job="lossd"} == 1
            or (
              max_over_time(lossd_device_healthy{job="lossd"}[1d]) unless lossd_device_healthy{job="lossd"}
            ) and on (job, instance) up{job="lossd"} == 1
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} serves without {{ $labels.device }}. Check the GPU and its driver, and restart.'

      - alert: LossdJobSuspended
        expr: lossd_jobs_suspended{job="lossd"} > 0
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} could not restore the checkpoint of a job. See lossctl top.'

      - alert: LossdRestarting
        expr: changes(process_start_time_seconds{job="lossd"}[1h]) > 2
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} keeps restarting. See its log for a failed device, or a lack of memory.'

      - alert: LossdNotCheckpointing
        expr: increase(lossd_checkpoint_failures_total{job="lossd"}[1h]) > 0
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} could not save a checkpoint on its timer. Check the disk of its --data_dir.'

      # A reason's series starts at 1, which increase() alone would miss.
      - alert: LossdCheckpointFailed
        expr: |
          sum by (job, instance, reason) (
            increase(lossd_requests_total{job="lossd", reason=~"DISK_.*|CHECKPOINT_DAMAGED"}[15m]) > 0
            or (
              lossd_requests_total{job="lossd", reason=~"DISK_.*|CHECKPOINT_DAMAGED"}
              unless last_over_time(lossd_requests_total{job="lossd"}[1h] offset 15m)
            )
          )
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} answered {{ $labels.reason }}. Check the disk of its --data_dir.'

      - alert: LossdOverloaded
        expr: |
          sum by (job, instance) (rate(lossd_requests_total{job="lossd", reason="OVERLOADED"}[5m]))
          / sum by (job, instance) (rate(lossd_requests_total{job="lossd"}[5m]))
          > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} refuses {{ $value | humanizePercentage }} of requests. Add devices or servers.'

      - alert: LossdMemoryNearlyFull
        expr: lossd_memory_resident_bytes{job="lossd"} / lossd_memory_limit_bytes{job="lossd"} > 0.9
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'Residents fill {{ $value | humanizePercentage }} of {{ $labels.device }} of {{ $labels.instance }}. Move or delete some.'

      - alert: LossdBuffersNearlyFull
        expr: |
          avg_over_time(lossd_buffer_used_bytes{job="lossd"}[5m])
          / lossd_buffer_limit_bytes{job="lossd"}
          > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'Replies fill the buffers of {{ $labels.device }} of {{ $labels.instance }}. Raise --buffer_limit, or add servers.'

      - alert: LossdUnauthenticatedRequests
        expr: rate(lossd_unauthenticated_total{job="lossd"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} keeps refusing a client. Look for one with an old token or no certificate.'
