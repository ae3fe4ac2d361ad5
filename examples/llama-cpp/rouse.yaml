# Put two GGUF files in models/, as chat.gguf and code.gguf, and then:
#   curl http://chat.localhost:8080/v1/completions -d '{"prompt": "Hello", "max_tokens": 8}'
x-model: &model
  command: >
    llama-server --port {port}
    --model models/{name}.gguf --alias {name}
  ready: http:/health
  hold: 5m
  # The two share one slot, so a request for one stops the other once that is not in use.
  group: gpu
  max_awake: 1
  passive:
  - { path: /health }

actors:
  chat: *model
  code:
    <<: *model
    env: { LLAMA_ARG_CTX_SIZE: 512 }
