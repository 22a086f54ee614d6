apiVersion: apps/v1
kind: Deployment
metadata:
  name: recurra-inference
spec:
  selector:
    matchLabels: {app: recurra-inference}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: recurra-inference}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      # Or the services would be announced in variables named like our own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: recurra-inference}
      containers:
        - name: inference
          image: recurra-inference
          args: [serve, --listen, "0.0.0.0:50051", --http, "0.0.0.0:8000", --metrics, "0.0.0.0:9464"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: recurra}
            - secretRef: {name: recurra-store, optional: true}
          env:
            - name: RECURRA_INFERENCE_TOKEN
              valueFrom:
                secretKeyRef: {name: recurra-tokens, key: RECURRA_INFERENCE_TOKEN}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9464}
          startupProbe: {grpc: {port: 50051}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50051}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          # The pod leaves the service first, so that its streams resume on the others.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          # A worker uses one core.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 3Gi}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata:
  name: recurra-inference
spec:
  selector: {app: recurra-inference}
  ports:
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000, appProtocol: kubernetes.io/ws}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: recurra-inference
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: recurra-inference}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: recurra-inference
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: recurra-inference}
  minReplicas: 2
  maxReplicas: 100
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    # Calls move to a new replica only as they age, so give it time to fill.
    scaleUp:
      policies: [{type: Percent, value: 100, periodSeconds: 300}]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 60}]
