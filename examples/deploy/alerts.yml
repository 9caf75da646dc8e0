# Prometheus alert rules for a master that runs with `metrics`, and is scraped as the job "aproc".
groups:
  - name: aproc
    rules:
      - alert: AprocDown
        expr: up{job="aproc"} == 0
        for: 2m
        annotations:
          summary: "The master at {{ $labels.instance }} does not answer."
      - alert: AprocNotReady
        expr: aproc_ready == 0
        for: 2m
        annotations:
          summary: "A group at {{ $labels.instance }} is not ready. `aproc status` says why."
      - alert: AprocWorkersRestarting
        expr: increase(aproc_restarts_total[10m]) > 5
        annotations:
          summary: "The workers of {{ $labels.group }} keep ending. `aproc events` says how."
      - alert: AprocJobsFailing
        expr: rate(aproc_jobs_failed_total[5m]) > 0.05 * rate(aproc_jobs_done_total[5m])
        for: 10m
        annotations:
          summary: "More than one job in twenty of {{ $labels.group }} is failing."
      - alert: AprocDeadLetters
        expr: increase(aproc_jobs_dead_total[10m]) > 0
        annotations:
          summary: "{{ $labels.group }} has sent items to the dead letters."
      - alert: AprocBacklogGrowing
        expr: aproc_backlog > 1000 and deriv(aproc_backlog[10m]) > 0
        for: 10m
        annotations:
          summary: "The backlog of {{ $labels.group }} is {{ $value }}, and is growing."
      - alert: AprocCronFailing
        expr: >-
          aproc_cron_last_run_timestamp_seconds
          unless aproc_cron_last_run_timestamp_seconds == aproc_cron_last_success_timestamp_seconds
        annotations:
          summary: "The last run of {{ $labels.group }} has failed."
