# Put a password in the file `password`, and then: psql -h 127.0.0.1 -p 15432 -U postgres
actors:
  db:
    command: |
      [ -d data ] || initdb -U postgres -A scram-sha-256 --pwfile password data
      exec postgres -D data -p {port} -k ''
    ready: exec:pg_isready -h 127.0.0.1 -p {port}
    hosts: []
    tcp: 127.0.0.1:15432
    # A silent session lets the database be paused, and its next query wakes it. A query that is
    # still running keeps it awake.
    sleep: pause
    quiet_connections: sleep
    busy: >
      [ 0 != "$(PGPASSWORD=$(cat password) psql -h 127.0.0.1 -p {port} -U postgres -Atc
      "select count(*) from pg_stat_activity where state = 'active' and pid != pg_backend_pid()")" ]
