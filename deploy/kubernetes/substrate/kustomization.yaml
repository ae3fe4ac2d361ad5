# Rouse behind Agent Substrate's atenet-router Service, for --substrate-api 2026-08.
# It changes none of Substrate's own objects. See docs/substrate.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ate-system
resources:
- ../base
patches:
- path: coordinator.yaml
- path: gateway.yaml
- target: { kind: NetworkPolicy, name: rouse-gateway }
  patch: |
    - { op: add, path: /spec/ingress/0/ports/-, value: { port: 8443 } }
    - { op: add, path: /spec/ingress/0/ports/-, value: { port: 8081 } }
    - { op: add, path: /spec/ingress/0/ports/-, value: { port: 8444 } }
    - { op: add, path: /spec/ingress/1/ports/-, value: { port: 9902 } }
