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
    # A silent session lets the server be paused, and the next keystroke wakes it. A client's
    # ServerAliveInterval counts as use, since Rouse cannot tell its messages from keystrokes.
    sleep: pause
    quiet_connections: sleep
