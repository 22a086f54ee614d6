# One run over two nodes. Edit the image and the arguments, then: kubectl apply -f training-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: recurra-run
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # When one pod dies the others stop too, and all resume from the first one's checkpoint.
  backoffLimit: 10
  template:
    metadata:
      labels: {app: recurra-run}
    spec:
      automountServiceAccountToken: false
      # Or the services would be announced in variables named like our own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      subdomain: recurra-run
      restartPolicy: OnFailure
      containers:
        - name: run
          image: registry.example.com/recurra-trainer:0.1.0
          workingDir: /state
          command: [torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(NODE_RANK)
            - --master-addr=recurra-run-0.recurra-run
            - --module
            - recurra.cli
            - train
            - tag
            - --train=s3://my-bucket/data/train.conllu
            - --name=mine
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: recurra}
            - secretRef: {name: recurra-store, optional: true}
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          volumeMounts: [{name: state, mountPath: /state}, {name: tmp, mountPath: /tmp}]
      # A checkpoint here outlives a container. To outlive the first pod, make it a volume claim.
      volumes: [{name: state, emptyDir: {}}, {name: tmp, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata:
  name: recurra-run
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: recurra-run}
---
# torchrun's ports have no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: recurra-run
spec:
  podSelector:
    matchLabels: {app: recurra-run}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: recurra-run}
