actors:
  site:
    command: python3 -m http.server {port} --bind 127.0.0.1
    dir: public
    passive:
    - { path: /healthz, asleep: 200 }
