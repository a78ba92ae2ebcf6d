groups:
  - name: raytrain
    rules:
      - alert: RunStalled
        expr: raytrain_run_step == raytrain_run_step offset 5m
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} has taken no step for 10 minutes.

      - alert: LossIsNaN
        expr: raytrain_run_loss != raytrain_run_loss  # only NaN differs from itself
        labels: {severity: critical}
        annotations:
          summary: The loss of run {{ $labels.run }} is NaN.

      # A run fails five steps after its first NaN, which is often between two scrapes.
      - alert: RunDiverged
        expr: increase(raytrain_runs_diverged_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A run failed with a NaN. `raytrain ls --state failed` lists it.

      - alert: GpuIdleWhileRunsWait
        expr: >-
          raytrain_worker_allocated{device!="cpu"} == 0
          and raytrain_worker_capacity > 0
          and on (instance) raytrain_queue_gpu_length > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.host }} is idle while runs wait. `raytrain status` says why."

      - alert: CacheDiskNearlyFull
        expr: raytrain_disk_free_bytes / raytrain_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Under a tenth of the service's disk is free. Runs pause when it is full.

      # A stalled loop is restarted after 20 s, which is often between two scrapes.
      - alert: ServiceLoopStalled
        expr: raytrain_loop_stalled == 1 or increase(raytrain_loop_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The service's {{ $labels.loop }} has stalled. `raytrain status` and service.log say more.

      - alert: ServiceDown
        expr: up{job="raytrain"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The service does not answer.
