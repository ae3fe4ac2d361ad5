# pip install jupyterlab
# A user is a folder with a token in it: mkdir -p labs/ann && openssl rand -hex 16 >labs/ann/.token
# Every lab runs as you, so this is for people who trust each other.
actors:
  lab/{name}:
    command: >
      export JUPYTER_TOKEN="$(cat .token)"; [ -n "$JUPYTER_TOKEN" ] &&
      exec jupyter lab --no-browser --allow-root
      --ip 127.0.0.1 --port {port} --ServerApp.allow_remote_access=True
    dir: labs/{name}
    ready: http
    # A forgotten tab does not wake it, and a running cell keeps it awake.
    wake_on: navigation
    # The lab wants its token with the question, so this is a command and not `busy: http:/PATH`.
    busy: ../../kernels-busy {port}
    # A hidden tab lets the lab be paused with its kernels, and running a cell wakes it.
    sleep: pause
    quiet_connections: sleep
