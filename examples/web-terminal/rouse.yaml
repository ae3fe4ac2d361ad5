# Install ttyd, put USER:PASSWORD in the file `login`, and open http://terminal.localhost:8080/
actors:
  terminal:
    command: >
      login="$(cat login)"; [ -n "$login" ] &&
      exec ttyd --interface 127.0.0.1 --port {port} --credential "$login" --check-origin --writable sh
    # A forgotten tab lets the terminal be paused with its shell, and the next keystroke wakes it.
    # A command that prints nothing is paused too, and goes on at that keystroke.
    sleep: pause
    quiet_connections: sleep
