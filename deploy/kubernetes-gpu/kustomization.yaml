# Gives each inference pod, and the trainer, one GPU. Set your images here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes]
images:
  - {name: registry.example.com/recurra-inference, newName: registry.example.com/recurra-inference-gpu}
  - {name: registry.example.com/recurra-trainer, newName: registry.example.com/recurra-trainer-gpu}
patches:
  - target: {kind: Deployment|StatefulSet}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device=cuda}
      - {op: add, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: 1}
      - {op: replace, path: /spec/template/spec/containers/0/resources/limits/memory, value: 8Gi}
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
