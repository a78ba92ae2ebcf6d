rule_files: [../../dashboards/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a run that stops stepping
    interval: 1m
    input_series:
      - {series: 'raytrain_run_step{run="stuck"}', values: 0+10x5 50x20}
      - {series: 'raytrain_run_step{run="slow"}', values: 0+1x25}
    alert_rule_test:
      - {eval_time: 14m, alertname: RunStalled, exp_alerts: []}
      - eval_time: 16m
        alertname: RunStalled
        exp_alerts:
          - exp_labels: {run: stuck, severity: warning}
            exp_annotations: {summary: Run stuck has taken no step for 10 minutes.}

  - name: NaN, seen or missed by the scrapes
    interval: 1m
    input_series:
      - {series: 'raytrain_run_loss{run="bad"}', values: 3 2 NaN NaN}
      - {series: 'raytrain_run_loss{run="good"}', values: 3 2 2 1}
      - {series: raytrain_runs_diverged_total, values: 4 4 4 5x30}
    alert_rule_test:
      - {eval_time: 1m, alertname: LossIsNaN, exp_alerts: []}
      - eval_time: 3m
        alertname: LossIsNaN
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations: {summary: The loss of run bad is NaN.}
      - {eval_time: 2m, alertname: RunDiverged, exp_alerts: []}
      - eval_time: 4m
        alertname: RunDiverged
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: A run failed with a NaN. `raytrain ls --state failed` lists it.}
      - {eval_time: 25m, alertname: RunDiverged, exp_alerts: []}

  - name: an idle GPU beside a busy one, a drained one and idle cores
    interval: 1m
    input_series:
      - {series: raytrain_queue_gpu_length, values: 0x14 2x20}
      - {series: 'raytrain_worker_allocated{host="a", device="gpu:0"}', values: 0x35}
      - {series: 'raytrain_worker_capacity{host="a", device="gpu:0"}', values: 1x35}
      - {series: 'raytrain_worker_allocated{host="a", device="gpu:1"}', values: 1x35}
      - {series: 'raytrain_worker_capacity{host="a", device="gpu:1"}', values: 1x35}
      - {series: 'raytrain_worker_allocated{host="a", device="gpu:2"}', values: 0x35}
      - {series: 'raytrain_worker_capacity{host="a", device="gpu:2"}', values: 0x35}
      - {series: 'raytrain_worker_allocated{host="a", device="cpu"}', values: 0x35}
      - {series: 'raytrain_worker_capacity{host="a", device="cpu"}', values: 8x35}
    alert_rule_test:
      - {eval_time: 20m, alertname: GpuIdleWhileRunsWait, exp_alerts: []}
      - eval_time: 26m
        alertname: GpuIdleWhileRunsWait
        exp_alerts:
          - exp_labels: {host: a, device: "gpu:0", severity: warning}
            exp_annotations: {summary: "gpu:0 on a is idle while runs wait. `raytrain status` says why."}

  - name: a disk that fills, and a service that goes
    interval: 1m
    input_series:
      - {series: raytrain_disk_free_bytes, values: 50x9 5x20}
      - {series: raytrain_disk_size_bytes, values: 100x30}
      - {series: 'up{job="raytrain"}', values: 1x9 0x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: CacheDiskNearlyFull, exp_alerts: []}
      - {eval_time: 12m, alertname: ServiceDown, exp_alerts: []}
      - eval_time: 16m
        alertname: CacheDiskNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Under a tenth of the service's disk is free. Runs pause when it is full.}
      - eval_time: 16m
        alertname: ServiceDown
        exp_alerts:
          - exp_labels: {job: raytrain, severity: critical}
            exp_annotations: {summary: The service does not answer.}

  - name: a stalled loop, seen or missed by the scrapes
    interval: 1m
    input_series:
      - {series: 'raytrain_loop_stalled{loop="supervisor"}', values: 0 0 1 1}
      - {series: 'raytrain_loop_restarts_total{loop="scheduler"}', values: 0 0 0 1}
    alert_rule_test:
      - {eval_time: 1m, alertname: ServiceLoopStalled, exp_alerts: []}
      - eval_time: 3m
        alertname: ServiceLoopStalled
        exp_alerts:
          - exp_labels: {loop: supervisor, severity: warning}
            exp_annotations:
              summary: The service's supervisor has stalled. `raytrain status` and service.log say more.
          - exp_labels: {loop: scheduler, severity: warning}
            exp_annotations:
              summary: The service's scheduler has stalled. `raytrain status` and service.log say more.
