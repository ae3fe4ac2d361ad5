# pip install mcp
actors:
  mcp/{name}:
    command: [python3, server.py]
    names: [acme, globex]
    # A session lives in the server's memory, which a pause keeps.
    sleep: pause
    # A client's idle event stream would otherwise keep it awake.
    passive:
    - { method: GET }
