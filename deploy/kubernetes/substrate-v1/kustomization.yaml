# Rouse behind the atenet-router Service of Agent Substrate 1.x. It changes none of Substrate's own
# objects. See docs/substrate.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ate-system
resources:
- ../base
- network-policy.yaml
patches:
- path: coordinator.yaml
- path: gateway.yaml
# No port is open to a client without a certificate, and Envoy's admin interface is on loopback.
- target: { kind: NetworkPolicy, name: rouse-gateway }
  patch: |
    - { op: replace, path: /spec/ingress/0/ports, value: [{ port: https }, { port: connect-tls }] }
    - { op: replace, path: /spec/ingress/1/ports, value: [{ port: envoy-metrics }] }
- patch: |
    { $patch: delete, apiVersion: v1, kind: Service, metadata: { name: rouse-gateway } }
