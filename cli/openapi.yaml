openapi: 3.1.0
info:
  title: Driftgate
  version: "1"
  description: >-
    The HTTP API of `driftgate serve`. Times are whole seconds, rounded up. A body is at most 1 MiB.
  license: { name: MIT OR Apache-2.0, identifier: MIT OR Apache-2.0 }
servers:
  - url: http://127.0.0.1:8429
# The check token is needed only if the node has one.
security: [{}, { checkToken: [] }, { checkTokenHeader: [] }]

paths:
  /v1/check:
    post:
      operationId: check
      summary: Charge one limit, or several, all or none
      description: A concurrency policy's answer has a `reservation`, to give to `/v1/release`.
      requestBody: { $ref: "#/components/requestBodies/Checks" }
      responses:
        "200": { $ref: "#/components/responses/Allowed" }
        "429": { $ref: "#/components/responses/Refused" }
        "503": { $ref: "#/components/responses/Refused" }
        4XX: { $ref: "#/components/responses/Problem" }
  /v1/peek:
    post:
      operationId: peek
      summary: Answer as a check would, and charge nothing
      requestBody: { $ref: "#/components/requestBodies/Checks" }
      responses:
        "200": { $ref: "#/components/responses/Allowed" }
        "429": { $ref: "#/components/responses/Refused" }
        4XX: { $ref: "#/components/responses/Problem" }
  /v1/reserve:
    post:
      operationId: reserve
      summary: Charge an estimate, to be settled, refunded or released on the same node
      requestBody: { $ref: "#/components/requestBodies/Checks" }
      responses:
        "200": { $ref: "#/components/responses/Allowed" }
        "429": { $ref: "#/components/responses/Refused" }
        "503": { $ref: "#/components/responses/Refused" }
        4XX: { $ref: "#/components/responses/Problem" }
  /v1/settle:
    post:
      operationId: settle
      summary: End a reservation at its actual cost
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [reservation, cost]
              additionalProperties: false
              properties:
                reservation: { type: string }
                cost:
                  description: One for each check of the reservation, in order. A permit's is ignored.
                  oneOf:
                    - $ref: "#/components/schemas/Count"
                    - { type: array, items: { $ref: "#/components/schemas/Count" } }
      responses:
        "204": { description: Settled }
        4XX: { $ref: "#/components/responses/Problem" }
  /v1/refund:
    post:
      operationId: refund
      summary: End a reservation at no cost, or give back what checks took
      requestBody:
        required: true
        content:
          application/json:
            schema:
              oneOf:
                - $ref: "#/components/schemas/Reservation"
                - $ref: "#/components/schemas/Checks"
      responses:
        "204": { description: Refunded }
        4XX: { $ref: "#/components/responses/Problem" }
  /v1/release:
    post:
      operationId: release
      summary: Free a reservation's concurrency permits, and keep its other charges
      requestBody:
        required: true
        content:
          application/json:
            schema: { $ref: "#/components/schemas/Reservation" }
      responses:
        "204": { description: Released }
        4XX: { $ref: "#/components/responses/Problem" }
  /v1/batch:
    post:
      operationId: batch
      summary: Decide independent checks
      requestBody:
        required: true
        content:
          application/json:
            schema: { type: array, minItems: 1, maxItems: 1000, items: { $ref: "#/components/schemas/Check" } }
      responses:
        "200":
          description: One result for each check, in order
          content:
            application/json:
              schema:
                type: object
                required: [results]
                additionalProperties: false
                properties:
                  results: { type: array, items: { $ref: "#/components/schemas/Result" } }
        "503": { $ref: "#/components/responses/Refused" }
        4XX: { $ref: "#/components/responses/Problem" }

  /v1/forward-auth:
    parameters: &forwarded
      - { name: X-Forwarded-Method, in: header, required: true, schema: { type: string } }
      - { name: X-Forwarded-Uri, in: header, required: true, schema: { type: string } }
      - { name: X-Forwarded-For, in: header, required: true, schema: { type: string } }
      - { name: X-Forwarded-Host, in: header, schema: { type: string } }
    get:
      operationId: forwardAuth
      summary: Decide a gateway's request by the node's rules
      description: Takes any method, and the client's own headers beside these.
      responses: &decided
        "200": { $ref: "#/components/responses/Passed" }
        "429": { $ref: "#/components/responses/Refused" }
        "503": { $ref: "#/components/responses/Refused" }
        4XX: { $ref: "#/components/responses/Problem" }
  /v1/forward-auth/sized:
    parameters: *forwarded
    get:
      operationId: forwardAuthSized
      summary: The same, for a gateway that also states the size of the body
      parameters: &sized
        - { name: X-Forwarded-Content-Length, in: header, schema: { type: integer } }
      responses: *decided
  /v1/forward-auth/nginx:
    parameters: *forwarded
    get:
      operationId: forwardAuthNginx
      summary: The same, in the form that auth_request can read
      parameters: *sized
      responses:
        "200": { $ref: "#/components/responses/Passed" }
        "403":
          description: Refused
          headers:
            Driftgate-Status: { description: The status for the client, required: true, schema: { type: integer } }
            Driftgate-Problem: { description: The body for the client, required: true, schema: { type: string } }
        4XX: { $ref: "#/components/responses/Problem" }

  /v1/operator/inspect:
    post:
      operationId: inspectKey
      summary: What this node knows of a key
      security: [{ operatorToken: [] }]
      requestBody: { $ref: "#/components/requestBodies/Key" }
      responses:
        "200":
          description: The key's standing under the policy and each of its plans
          content:
            application/json:
              schema: { $ref: "#/components/schemas/KeyStatus" }
        4XX: { $ref: "#/components/responses/Problem" }
  /v1/operator/reset:
    post:
      operationId: resetKey
      summary: Give a key its whole quota back, on every node
      security: [{ operatorToken: [] }]
      requestBody: { $ref: "#/components/requestBodies/Key" }
      responses:
        "204": { description: Reset }
        4XX: { $ref: "#/components/responses/Problem" }
  /v1/operator/forget:
    post:
      operationId: forgetMember
      summary: Drop a dead member, on every node
      security: [{ operatorToken: [] }]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [member]
              additionalProperties: false
              properties:
                member: { type: string }
      responses:
        "204": { description: Forgotten }
        4XX: { $ref: "#/components/responses/Problem" }

  /v1/status:
    get:
      operationId: status
      summary: Members, policies and health. Keys are masked without the operator token.
      security: [{}, { operatorToken: [] }]
      responses:
        "200":
          description: The node's status
          content:
            application/json:
              schema: { $ref: "#/components/schemas/Status" }
        4XX: { $ref: "#/components/responses/Problem" }
  /:
    get:
      operationId: page
      summary: The status as a web page
      security: []
      responses:
        "200": { description: The page, content: { text/html: {} } }
  /metrics:
    get:
      operationId: metrics
      summary: Metrics for Prometheus
      security: []
      responses:
        "200": { description: The metrics, content: { text/plain: {} } }
  /readyz:
    get:
      operationId: ready
      summary: Whether to send this node traffic
      security: []
      responses:
        "200": { description: "It has joined, or given up waiting", content: { text/plain: {} } }
        "503": { description: It is joining or draining, content: { text/plain: {} } }
  /healthz:
    get:
      operationId: healthy
      summary: Whether the process answers
      security: []
      responses:
        "200": { description: It does, content: { text/plain: {} } }
  /openapi.yaml:
    get:
      operationId: description
      summary: This description
      security: []
      responses:
        "200": { description: The description, content: { application/yaml: {} } }

components:
  securitySchemes:
    checkToken: { type: http, scheme: bearer }
    checkTokenHeader: { type: apiKey, in: header, name: Driftgate-Token }
    operatorToken: { type: http, scheme: bearer }

  requestBodies:
    Checks:
      required: true
      content:
        application/json:
          schema: { $ref: "#/components/schemas/Checks" }
    Key:
      required: true
      content:
        application/json:
          schema:
            type: object
            required: [policy, key]
            additionalProperties: false
            properties:
              policy: { type: string }
              key: { type: string }

  responses:
    Allowed:
      description: Allowed. The quota headers are those that the node is set to send.
      headers: &quota
        RateLimit: { schema: { type: string } }
        RateLimit-Policy: { schema: { type: string } }
        RateLimit-Limit: { schema: { type: integer } }
        RateLimit-Remaining: { schema: { type: integer } }
        RateLimit-Reset: { schema: { type: integer } }
      content:
        application/json:
          schema: { $ref: "#/components/schemas/Result" }
    Passed:
      description: Allowed. `Driftgate-Stamp`, if there is one, is for the upstream request.
      headers: *quota
    Refused:
      description: Refused, with nothing charged. The status, headers and body can go to the client as they are.
      headers:
        Retry-After: { description: Absent if waiting cannot help, schema: { type: integer, minimum: 1 } }
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/Refusal" }
    Problem:
      description: The request cannot be acted on
      content:
        application/problem+json:
          schema:
            type: object
            required: [type, title, status, code, detail]
            additionalProperties: false
            properties:
              type: { type: string }
              title: { type: string }
              status: { type: integer }
              detail: { type: string }
              code:
                enum:
                  - malformed_request
                  - token_required
                  - no_operator_token
                  - unknown_path
                  - unknown_policy
                  - unknown_plan
                  - unknown_reservation
                  - wrong_method
                  - request_timeout
                  - not_possible
                  - request_too_large

  schemas:
    Count: { type: integer, minimum: 0 }
    Check:
      type: object
      required: [policy, key]
      additionalProperties: false
      properties:
        policy: { type: string }
        key: { type: string, minLength: 1, maxLength: 4096 }
        cost: { type: integer, minimum: 0, default: 1 }
        plan: { type: string }
    Checks:
      oneOf:
        - $ref: "#/components/schemas/Check"
        - { type: array, minItems: 1, maxItems: 64, items: { $ref: "#/components/schemas/Check" } }
    Reservation:
      type: object
      required: [reservation]
      additionalProperties: false
      properties:
        reservation: { type: string }
    Result:
      description: Under several limits, that with the least remaining, and each one in `results`.
      type: object
      required: [allowed, policy, limit, remaining, reset]
      additionalProperties: false
      properties:
        allowed: { type: boolean }
        policy: { type: string }
        limit: { $ref: "#/components/schemas/Count" }
        remaining: { $ref: "#/components/schemas/Count" }
        reset: { $ref: "#/components/schemas/Count" }
        retry_after: { description: In a batch; absent if waiting cannot help, type: integer, minimum: 1 }
        would_refuse: { description: A shadow policy is over its limit, const: true }
        exempt: { description: The key has no limit under this policy, const: true }
        reservation: { type: string }
        results: { type: array, items: { $ref: "#/components/schemas/Result" } }
    Refusal:
      type: object
      required: [type, title, status, detail, code, retryable, request_id]
      additionalProperties: false
      properties:
        type: { type: string }
        title: { type: string }
        status: { type: integer }
        detail: { type: string }
        violated-policies: { type: array, items: { type: string } }
        code: { enum: [rate_limit_exceeded, secondary_rate_limit, concurrency_limit_exceeded, overloaded] }
        scope: { type: [string, "null"] }
        policy: { type: [string, "null"] }
        retryable: { type: boolean }
        retry_after: { type: [integer, "null"] }
        request_id: { type: string }
    KeyStatus:
      type: object
      required: [policy, exempt, quotas]
      additionalProperties: false
      properties:
        policy: { type: string }
        exempt: { type: boolean }
        quotas:
          type: array
          items:
            description: The other members are this node's share and loans, in tokens.
            type: object
            required: [plan, limit, remaining, reset_ms]
            additionalProperties: { type: number }
            properties:
              plan: { type: [string, "null"] }
              limit: { type: string }
              remaining: { $ref: "#/components/schemas/Count" }
              reset_ms: { $ref: "#/components/schemas/Count" }
    Status:
      type: object
      required: [name, ready, members, silent, policies, most_refused, degraded]
      additionalProperties: false
      properties:
        name: { type: string }
        region: { type: string }
        version: { type: string }
        clustered: { type: boolean }
        ready: { type: boolean }
        uptime_seconds: { $ref: "#/components/schemas/Count" }
        drift_window_ms: { $ref: "#/components/schemas/Count" }
        on_partition: { enum: [majority, hold, open] }
        keys: { $ref: "#/components/schemas/Count" }
        max_keys: { $ref: "#/components/schemas/Count" }
        evictions: { $ref: "#/components/schemas/Count" }
        waiters: { $ref: "#/components/schemas/Count" }
        loans_borrowed: { $ref: "#/components/schemas/Count" }
        loans_lent: { $ref: "#/components/schemas/Count" }
        relay: { description: "The node that passes this one's gossip on; null in a small cluster", type: [string, "null"] }
        cross_region_bytes: { $ref: "#/components/schemas/Count" }
        members: { description: "The live nodes, this one included", type: array, items: { $ref: "#/components/schemas/Member" } }
        silent: { type: array, items: { $ref: "#/components/schemas/Member" } }
        policies:
          type: array
          items:
            type: object
            additionalProperties: false
            properties:
              name: { type: string }
              limit: { type: string }
              algorithm: { type: string }
              burst: { $ref: "#/components/schemas/Count" }
              overshoot: { type: number }
              bound: { type: string }
              shadow: { type: boolean }
              holders: { $ref: "#/components/schemas/Count" }
              allowed: { $ref: "#/components/schemas/Count" }
              refused: { $ref: "#/components/schemas/Count" }
        most_refused:
          type: array
          items:
            type: object
            additionalProperties: false
            properties:
              policy: { type: string }
              key: { type: string }
              refused: { $ref: "#/components/schemas/Count" }
        degraded:
          type: array
          items:
            type: object
            additionalProperties: false
            properties:
              code: { type: string }
              cause: { type: string }
    Member:
      type: object
      required: [name, region, is_self, policies_differ]
      additionalProperties: false
      properties:
        name: { type: string }
        region: { type: string }
        address: { type: [string, "null"] }
        is_self: { type: boolean }
        round_trip_ms: { type: [number, "null"] }
        view_lag_ms: { type: [number, "null"] }
        policies_differ: { type: boolean }
