openapi: 3.1.0
info:
  title: Rouse backend API
  version: "1"
  description: What a platform implements so that Rouse can wake its actors. backend.md explains it.
  license: { name: Apache 2.0, identifier: Apache-2.0 }
security:
- {}
- token: []
- certificate: []
paths:
  /lookup:
    post:
      operationId: lookup
      summary: Find a running actor. Takes no lock and wakes nothing.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [actor]
              properties:
                actor: { $ref: "#/components/schemas/Actor" }
      responses:
        "200":
          description: Where the actor runs, or a null address. At most 64 KiB.
          content:
            application/json:
              schema:
                oneOf:
                - $ref: "#/components/schemas/Route"
                - type: object
                  required: [address]
                  properties:
                    address: { type: "null" }
        "401": { $ref: "#/components/responses/Denied" }
        "403": { $ref: "#/components/responses/Denied" }
        "404": { $ref: "#/components/responses/NotFound" }
        default: { $ref: "#/components/responses/Other" }
  /resume:
    post:
      operationId: resume
      summary: Start the actor, and answer once it runs. Idempotent.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [actor, fencing_token]
              properties:
                actor: { $ref: "#/components/schemas/Actor" }
                fencing_token:
                  description: Grows with each resume call for an actor. Fits in 63 bits.
                  type: string
                  pattern: "^[0-9]{1,19}$"
                  examples: ["1798000000000123"]
      responses:
        "200":
          description: The actor runs. At most 64 KiB.
          content:
            application/json:
              schema: { $ref: "#/components/schemas/Route" }
        "401": { $ref: "#/components/responses/Denied" }
        "403": { $ref: "#/components/responses/Denied" }
        "404": { $ref: "#/components/responses/NotFound" }
        "409": { $ref: "#/components/responses/Locked" }
        "423": { $ref: "#/components/responses/Locked" }
        "429": { $ref: "#/components/responses/Full" }
        "503": { $ref: "#/components/responses/Full" }
        default: { $ref: "#/components/responses/Other" }
components:
  schemas:
    Actor:
      description: "`space/name` or `name`. Each part is a DNS label in lower case."
      type: string
      pattern: "^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?/)?[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$"
      examples: [demo/a]
    Route:
      type: object
      required: [address]
      properties:
        address:
          description: "`IP:port`, `[IPv6]:port` or `host:port`."
          type: string
          examples: ["10.0.0.7:9000"]
        route_ttl_ms:
          description: >-
            For this long the address, on new and open connections alike, serves this actor,
            refuses connections, or answers 421 with `x-rouse-stale` without acting on the
            request. With 0 the address is never cached.
          type: integer
          minimum: 0
          default: 0
  responses:
    NotFound:
      description: There is no such actor (`actor_not_found`).
    Denied:
      description: >-
        The call is not allowed (`actor_denied`). A 401 with `WWW-Authenticate`,
        to a call that had a token, is `backend_unavailable`, and is retried.
    Locked:
      description: Another operation is under way, or the token is too low (`actor_locked`). Retried.
      headers: { Retry-After: { $ref: "#/components/headers/RetryAfter" } }
    Full:
      description: There is no room (`no_capacity`). Retried.
      headers: { Retry-After: { $ref: "#/components/headers/RetryAfter" } }
    Other:
      description: >-
        409, 423, 429 and 503 mean the same on both calls. 408 and any other 5xx are
        `backend_unavailable`, and are retried. Anything else is `actor_failed`.
  headers:
    RetryAfter:
      description: Seconds, or a date. This call is not repeated for this actor until then, for at most 5 minutes.
      schema: { type: string }
  securitySchemes:
    token: { type: http, scheme: bearer, description: From --backend-token-file. }
    certificate: { type: mutualTLS, description: From --backend-cert. }
