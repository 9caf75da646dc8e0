apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly-report
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 30
          containers:
            - name: report
              image: nightly:1.0  # built like the Dockerfile's, from examples/nightly
              command: [aproc, once, "report:build", --name, report, --timeout, 2h]
              env:
                # Forbid covers only this CronJob. The lease also covers a run started by hand.
                - name: APROC_LOCK
                  valueFrom:
                    secretKeyRef: {name: push, key: redis-url}
