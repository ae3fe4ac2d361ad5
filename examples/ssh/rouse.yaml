# Put a public key in the file `authorized_keys`, and then: ssh -p 2222 127.0.0.1
actors:
  shell:
    # Every client seems to come from Envoy, so a penalty for one would shut out all.
    command: |
      [ -e host_key ] || ssh-keygen -q -N '' -f host_key
      exec "$(command -v sshd)" -De -f /dev/null -h "$PWD/host_key" -o ListenAddress=127.0.0.1:{port} \
        -o "AuthorizedKeysFile=$PWD/authorized_keys" -o PasswordAuthentication=no \
        -o StrictModes=no -o PidFile=none -o PerSourcePenalties=no
    hosts: []
    tcp: 127.0.0.1:2222
