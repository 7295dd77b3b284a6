# kubectl apply -k deploy/kubernetes, after volume.yaml. docs/deploy.md says how to make secrets/token.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [learner.yaml, actors.yaml]
images:
  - { name: troupe, newName: registry.example.com/troupe }
secretGenerator:
  - name: troupe
    files: [secrets/token]
    options: { disableNameSuffixHash: true }
