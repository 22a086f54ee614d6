apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: recurra-trainer
spec:
  replicas: 1
  serviceName: recurra-trainer
  selector:
    matchLabels: {app: recurra-trainer}
  template:
    metadata:
      labels: {app: recurra-trainer}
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
      containers:
        - name: trainer
          image: recurra-trainer
          args: [trainer, --listen, "0.0.0.0:50051", --metrics, "0.0.0.0:9464", --state, /state]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: recurra}
            - secretRef: {name: recurra-store, optional: true}
          env:
            - name: RECURRA_TRAINING_TOKEN
              valueFrom:
                secretKeyRef: {name: recurra-tokens, key: RECURRA_TRAINING_TOKEN}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          startupProbe: {grpc: {port: 50051}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50051}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "4", memory: 8Gi}
          volumeMounts: [{name: state, mountPath: /state}, {name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: recurra-trainer
spec:
  selector: {app: recurra-trainer}
  ports: [{name: grpc, port: 50052, targetPort: grpc, appProtocol: kubernetes.io/h2c}]
