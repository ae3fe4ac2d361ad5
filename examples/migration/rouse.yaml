# pip install gunicorn 'psycopg[binary]'
# echo "PGPASSWORD=$(openssl rand -hex 16)" >secrets.env
defaults:
  env: { PGHOST: 127.0.0.1, PGPORT: 15433, PGUSER: postgres }
  env_file: secrets.env
actors:
  db:
    command: |
      [ -d data ] || printenv PGPASSWORD | initdb -U postgres -A scram-sha-256 --pwfile /dev/stdin data
      exec postgres -D data -k ''
    port: 15433
    ready: exec:pg_isready
    hosts: []
    # On TERM, PostgreSQL would wait for every client to leave.
    stop_signal: INT
  migrate:
    command: psql --set ON_ERROR_STOP=1 --single-transaction --file schema.sql
    ready: exit
    needs: [db]
  app:
    command: [gunicorn, "--bind=127.0.0.1:{port}", "app:app"]
    needs: [db, migrate]
