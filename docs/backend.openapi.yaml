openapi: 3.1.0
info:
  title: Rouse backend API
  version: "1"
  description: What a platform implements so that Rouse can wake its actors and put them to sleep. backend.md explains it.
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
              allOf:
              - $ref: "#/components/schemas/FencedCall"
              - type: object
                properties:
                  context:
                    description: >-
                      The headers named by --pass-header, from the request that caused this call.
                      At most 4 KiB in all, and absent if there are none.
                    type: object
                    additionalProperties: { type: string }
                    examples: [{ x-user: ann }]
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
  /suspend:
    post:
      operationId: suspend
      summary: Stop the actor, and answer once it is asleep. Idempotent. Called only under --idle.
      description: >-
        Once a stop has begun, /lookup should answer null, and /resume must wait for it to end
        or answer 409.
      requestBody:
        required: true
        content:
          application/json:
            schema: { $ref: "#/components/schemas/FencedCall" }
      responses:
        "200": { description: "It is asleep. The body is empty or JSON, and at most 64 KiB." }
        "409": { $ref: "#/components/responses/Busy" }
        "423": { $ref: "#/components/responses/Busy" }
        "408": { $ref: "#/components/responses/UnknownOutcome" }
        4XX: { description: "Refused, with the actor untouched. Tried again with backoff." }
        default: { $ref: "#/components/responses/UnknownOutcome" }
  /list:
    post:
      operationId: list
      summary: A page of running actors, for Rouse to adopt. Optional.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [cursor]
              properties:
                cursor: { type: [string, "null"], description: Null for the first page. }
      responses:
        "200":
          description: At most 16 MiB.
          content:
            application/json:
              schema:
                type: object
                required: [actors]
                properties:
                  actors: { type: array, items: { $ref: "#/components/schemas/Actor" } }
                  cursor: { type: [string, "null"], description: Null on the last page. }
        "404": { description: This backend cannot list its actors. }
components:
  schemas:
    FencedCall:
      type: object
      required: [actor, fencing_token]
      properties:
        actor: { $ref: "#/components/schemas/Actor" }
        fencing_token:
          description: Grows with each resume or suspend call for an actor. Fits in 63 bits.
          type: string
          pattern: "^[0-9]{1,19}$"
          examples: ["1798000000000123"]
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
        idle_ms:
          description: >-
            Overrides --idle for this actor, and is ignored without that flag. 0 means never, and
            anything else under 2000 means 2000.
          type: [integer, "null"]
          minimum: 0
        ready_check:
          description: Overrides --ready-check for this actor.
          type: [string, "null"]
          examples: [tcp, http, "http:/healthz", none]
        named_ports:
          description: More addresses of this actor, under the same promise. Each name is a DNS label.
          type: [object, "null"]
          additionalProperties: { type: string }
          examples: [{ ide: "10.0.0.7:8443", "3000": "10.0.0.7:3000" }]
  responses:
    Busy:
      description: It stays awake, and is asked again within another idle time.
    UnknownOutcome:
      description: It may be half stopped, so it gets no request until a resume has succeeded.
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
        409, 423, 429 and 503 mean the same on /lookup and /resume. 408 and any other 5xx are
        `backend_unavailable`, and are retried. Anything else is `actor_failed`.
  headers:
    RetryAfter:
      description: Seconds, or a date. This call is not repeated for this actor until then, for at most 5 minutes.
      schema: { type: string }
  securitySchemes:
    token: { type: http, scheme: bearer, description: From --backend-token-file. }
    certificate: { type: mutualTLS, description: From --backend-cert. }
