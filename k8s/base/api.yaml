apiVersion: apps/v1
kind: Deployment
metadata:
  name: bonsaiq-api
  labels: {app.kubernetes.io/component: api}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/component: api}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would set variables named BONSAIQ_*
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: api}
      terminationGracePeriodSeconds: 630
      containers:
        - name: api
          image: bonsaiq
          args:
            - api
            - --host=0.0.0.0
            - --port=8080
            - --config=/etc/bonsaiq/config.toml
            - --drain-timeout=600
            - --log-format=json
          env:
            - name: BONSAIQ_REDIS_URL
              valueFrom:
                secretKeyRef: {name: bonsaiq-redis, key: BONSAIQ_REDIS_URL}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 12  # while Redis restarts, a 503 says more than a refused connection
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # until the Service has stopped sending requests here
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/bonsaiq, readOnly: true}
      volumes:
        - name: config
          secret: {secretName: bonsaiq-config}
---
apiVersion: v1
kind: Service
metadata:
  name: bonsaiq-api
  labels: {app.kubernetes.io/component: api}
spec:
  selector: {app.kubernetes.io/component: api}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bonsaiq-api
  labels: {app.kubernetes.io/component: api}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: api}
