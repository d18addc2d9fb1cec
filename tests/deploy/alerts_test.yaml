# For promtool. Beside each series that must raise an alert is one that just must not.
rule_files: [../../deploy/helm/lossd/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a job without servers is absent, whatever other jobs have
    interval: 1m
    input_series:
      - {series: 'up{job="lossd", instance="a"}', values: 1x5 stale}
      - {series: 'up{job="other", instance="b"}', values: 1x20}
    alert_rule_test:
      - {alertname: LossdAbsent, eval_time: 15m}
      - alertname: LossdAbsent
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: lossd, severity: critical}
            exp_annotations:
              summary: Prometheus finds no server of lossd. See whether any is running.

  - name: a restart is not an outage
    interval: 1m
    input_series:
      - {series: 'up{job="lossd", instance="a"}', values: 1 0x9}
      - {series: 'up{job="lossd", instance="b"}', values: 1x5 0x4}
      - {series: 'up{job="other", instance="c"}', values: 0x10}
    alert_rule_test:
      - alertname: LossdDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: lossd, instance: a, severity: critical}
            exp_annotations:
              summary: a does not answer. See its log, and that port 9090 is open to Prometheus.

  - name: a failed device is remembered for a while after the restart
    interval: 1m
    input_series:
      - series: lossd_device_healthy{job="lossd", instance="a", device="cuda:0"}
        values: 1 0 stale 1x20
      - series: lossd_device_healthy{job="lossd", instance="a", device="cuda:1"}
        values: 1 1 stale 1x20
    alert_rule_test:
      - alertname: LossdDeviceFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: lossd, instance: a, device: "cuda:0", severity: critical}
            exp_annotations:
              summary: cuda:0 of a has failed. Check the GPU and its driver.
      - {alertname: LossdDeviceFailed, eval_time: 20m}

  - name: a GPU is missing if the server says so or has lost it, but not if the server is down
    interval: 1m
    input_series:
      - {series: 'lossd_device_missing{job="lossd", instance="a", device="cuda:0"}', values: 0x20}
      - {series: 'lossd_device_missing{job="lossd", instance="a", device="cuda:1"}', values: 1x20}
      - {series: 'up{job="lossd", instance="b"}', values: 1x20}
      - {series: 'lossd_device_healthy{job="lossd", instance="b", device="cuda:0"}', values: 1x20}
      - {series: 'lossd_device_healthy{job="lossd", instance="b", device="cuda:1"}', values: 1x5 stale}
      - {series: 'up{job="lossd", instance="c"}', values: 1x5 0x15}
      - {series: 'lossd_device_healthy{job="lossd", instance="c", device="cuda:0"}', values: 1x5 stale}
    alert_rule_test:
      - alertname: LossdDeviceMissing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: lossd, instance: a, device: "cuda:1", severity: critical}
            exp_annotations:
              summary: a serves without cuda:1. Check the GPU and its driver, and restart.
          - exp_labels: {job: lossd, instance: b, device: "cuda:1", severity: critical}
            exp_annotations:
              summary: b serves without cuda:1. Check the GPU and its driver, and restart.

  - name: one suspended job is enough
    interval: 1m
    input_series:
      - {series: 'lossd_jobs_suspended{job="lossd", instance="a"}', values: 1x5}
      - {series: 'lossd_jobs_suspended{job="lossd", instance="b"}', values: 0x5}
    alert_rule_test:
      - alertname: LossdJobSuspended
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: lossd, instance: a, severity: critical}
            exp_annotations:
              summary: a could not restore the checkpoint of a job. See lossctl top.

  - name: the first failed checkpoint counts, as does a later one, but not an old one
    interval: 1m
    input_series:
      - series: lossd_requests_total{job="lossd", instance="a", method="Save", reason="DISK_FULL"}
        values: _x30 1x30
      - series: lossd_requests_total{job="lossd", instance="b", method="Save", reason="DISK_FAILED"}
        values: 1x30 2x30
      - series: lossd_requests_total{job="lossd", instance="c", method="Save", reason="DISK_FULL"}
        values: 1x17 stale _x5 1x30
      - series: lossd_requests_total{job="lossd", instance="d", method="Save", reason="OK"}
        values: _x30 1+1x30
    alert_rule_test:
      - alertname: LossdCheckpointFailed
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: lossd, instance: a, reason: DISK_FULL, severity: critical}
            exp_annotations:
              summary: a answered DISK_FULL. Check the disk of its --data_dir.
          - exp_labels: {job: lossd, instance: b, reason: DISK_FAILED, severity: critical}
            exp_annotations:
              summary: b answered DISK_FAILED. Check the disk of its --data_dir.
      - {alertname: LossdCheckpointFailed, eval_time: 50m}

  - name: overload is a share of each server's requests
    interval: 1m
    input_series:
      - {series: 'lossd_requests_total{job="lossd", instance="a", reason="OK"}', values: 0+94x20}
      - {series: 'lossd_requests_total{job="lossd", instance="a", reason="OVERLOADED"}', values: 0+6x20}
      - {series: 'lossd_requests_total{job="lossd", instance="b", reason="OK"}', values: 0+9600x20}
      - {series: 'lossd_requests_total{job="lossd", instance="b", reason="OVERLOADED"}', values: 0+400x20}
    alert_rule_test:
      - {alertname: LossdOverloaded, eval_time: 9m}
      - alertname: LossdOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: lossd, instance: a, severity: warning}
            exp_annotations:
              summary: a refuses 6% of requests. Add devices or servers.

  - name: memory that calls will give back is no cause
    interval: 1m
    input_series:
      - {series: 'lossd_memory_limit_bytes{job="lossd", instance="a", device="cuda:0"}', values: 100x20}
      - {series: 'lossd_memory_resident_bytes{job="lossd", instance="a", device="cuda:0"}', values: 91x20}
      - {series: 'lossd_memory_limit_bytes{job="lossd", instance="a", device="cuda:1"}', values: 100x20}
      - {series: 'lossd_memory_resident_bytes{job="lossd", instance="a", device="cuda:1"}', values: 89x20}
      - {series: 'lossd_memory_used_bytes{job="lossd", instance="a", device="cuda:1"}', values: 100x20}
    alert_rule_test:
      - {alertname: LossdMemoryNearlyFull, eval_time: 14m}
      - alertname: LossdMemoryNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: lossd, instance: a, device: "cuda:0", severity: warning}
            exp_annotations:
              summary: Residents fill 91% of cuda:0 of a. Move or delete some.

  - name: a dip does not hide full buffers
    interval: 1m
    input_series:
      - {series: 'lossd_buffer_limit_bytes{job="lossd", instance="a", device="cpu:0"}', values: 100x20}
      - {series: 'lossd_buffer_used_bytes{job="lossd", instance="a", device="cpu:0"}', values: 99x7 80 99x10}
      - {series: 'lossd_buffer_limit_bytes{job="lossd", instance="b", device="cpu:0"}', values: 100x20}
      - {series: 'lossd_buffer_used_bytes{job="lossd", instance="b", device="cpu:0"}', values: 89x20}
    alert_rule_test:
      - alertname: LossdBuffersNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: lossd, instance: a, device: "cpu:0", severity: warning}
            exp_annotations:
              summary: Replies fill the buffers of cpu:0 of a. Raise --buffer_limit, or add servers.

  - name: one mistyped token is no cause
    interval: 1m
    input_series:
      - {series: 'lossd_unauthenticated_total{job="lossd", instance="a"}', values: 0+1x20}
      - {series: 'lossd_unauthenticated_total{job="lossd", instance="b"}', values: 0x16 1x3}
    alert_rule_test:
      - alertname: LossdUnauthenticatedRequests
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: lossd, instance: a, severity: warning}
            exp_annotations:
              summary: a keeps refusing a client. Look for one with an old token or no certificate.

  - name: restarts count from the third, and the timer's failures from the first
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="lossd", instance="a"}', values: 1x5 2x5 3x5 4x5}
      - {series: 'lossd_checkpoint_failures_total{job="lossd", instance="a"}', values: 0x15 1x8}
    alert_rule_test:
      - {alertname: LossdRestarting, eval_time: 15m}
      - {alertname: LossdNotCheckpointing, eval_time: 15m}
      - alertname: LossdRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: lossd, instance: a, severity: warning}
            exp_annotations:
              summary: a keeps restarting. See its log for a failed device, or a lack of memory.
      - alertname: LossdNotCheckpointing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: lossd, instance: a, severity: critical}
            exp_annotations:
              summary: a could not save a checkpoint on its timer. Check the disk of its --data_dir.
