# The same for --substrate-api 2026-07, whose workers speak no TLS.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../substrate
patches:
- target: { kind: Deployment, name: rouse-coordinator }
  patch: |
    - { op: test, path: /spec/template/spec/containers/0/args/9, value: --substrate-api=2026-08 }
    - { op: replace, path: /spec/template/spec/containers/0/args/9, value: --substrate-api=2026-07 }
# Each Envoy's first three arguments are --upstream-ca, --upstream-cert and --substrate-api. Its
# last is --connect-listen, and this version has no tunnels.
- target: { kind: Deployment, name: rouse-gateway }
  patch: |
    - { op: test, path: /spec/template/spec/containers/0/args/13, value: "--connect-listen=0.0.0.0:8081" }
    - { op: remove, path: /spec/template/spec/containers/0/args/13 }
    - { op: test, path: /spec/template/spec/containers/1/args/15, value: "--connect-listen=0.0.0.0:8444" }
    - { op: remove, path: /spec/template/spec/containers/1/args/15 }
    - { op: remove, path: /spec/template/spec/containers/0/args/0 }
    - { op: remove, path: /spec/template/spec/containers/0/args/0 }
    - { op: replace, path: /spec/template/spec/containers/0/args/0, value: --substrate-api=2026-07 }
    - { op: remove, path: /spec/template/spec/containers/1/args/0 }
    - { op: remove, path: /spec/template/spec/containers/1/args/0 }
    - { op: replace, path: /spec/template/spec/containers/1/args/0, value: --substrate-api=2026-07 }
