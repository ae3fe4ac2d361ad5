apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- coordinator.yaml
- gateway.yaml
- valkey.yaml
- network-policy.yaml
