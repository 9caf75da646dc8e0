apiVersion: apps/v1
kind: Deployment
metadata:
  name: push-web
spec:
  replicas: 2
  selector:
    matchLabels: {app: push-web}
  template:
    metadata:
      labels: {app: push-web}
    spec:
      # Longer than the pause before the stop (5), grace (20) and kill_after (5) together.
      terminationGracePeriodSeconds: 35
      containers:
        - name: web
          image: push:1.0
          env:
            - name: REDIS_URL
              valueFrom:
                secretKeyRef: {name: push, key: redis-url}
            # An OOM kill takes the whole container, so recycle a worker well before the limit.
            - {name: APROC_MAX_MEMORY, value: 150M}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          resources:
            # With no count, there is one worker for each CPU of this limit.
            limits: {cpu: "2", memory: 512Mi}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 5
          lifecycle:
            # Traffic still arrives for a moment after a pod is told to go.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            allowPrivilegeEscalation: false
