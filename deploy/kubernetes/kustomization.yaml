# Set your images and your store here. docs/deployment.md names the secrets to create.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [inference.yaml, trainer.yaml]
images:
  - {name: recurra-inference, newName: registry.example.com/recurra-inference, newTag: 0.1.0}
  - {name: recurra-trainer, newName: registry.example.com/recurra-trainer, newTag: 0.1.0}
configMapGenerator:
  - name: recurra
    literals: [RECURRA_MODELS=s3://my-bucket/models]
    options: {disableNameSuffixHash: true}
