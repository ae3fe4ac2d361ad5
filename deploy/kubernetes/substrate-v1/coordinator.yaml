apiVersion: apps/v1
kind: Deployment
metadata:
  name: rouse-coordinator
spec:
  template:
    spec:
      # ateapi sees the same identity as before.
      serviceAccountName: atenet-router
      containers:
      - name: coordinator
        args:
        - serve
        - --backend=substrate://api.ate-system.svc:443
        - --backend-ca=/run/identity/ateapi-ca.pem
        - --backend-cert=/run/identity/client.pem
        - --valkey=valkey://:$(VALKEY_PASSWORD)@rouse-valkey:6379
        - --listen=0.0.0.0:7400
        - --admin-listen=0.0.0.0:7401
        - --drain-timeout=25s
        - --log-format=json
        - --substrate-api=v1
        - --dual-stack
        volumeMounts:
        - { name: identity, mountPath: /run/identity, readOnly: true }
      volumes:
      - name: identity
        projected:
          sources:
          - podCertificate:
              signerName: podidentity.podcert.ate.dev/identity
              keyType: ECDSAP256
              credentialBundlePath: client.pem
          - clusterTrustBundle:
              signerName: servicedns.podcert.ate.dev/identity
              labelSelector:
                matchLabels: { podcert.ate.dev/canarying: live }
              path: ateapi-ca.pem
