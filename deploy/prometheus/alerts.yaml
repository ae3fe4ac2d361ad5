# Refusals are counted in Envoy, because no coordinator sees coordinator_unavailable.
groups:
- name: rouse
  rules:
  - alert: RouseRefusesRequests
    # The reasons left out are the client's or the route's doing.
    expr: |
      sum by (reason) (rate(rouse_filter_refusals{reason!~"invalid_actor|invalid_deadline|actor_not_found|actor_denied|actor_asleep"}[5m])) > 0.05
    for: 5m
    labels: { severity: critical }
    annotations:
      summary: '{{ $value | humanize }} requests a second are refused with {{ $labels.reason }}.'
      runbook: docs/runbook.md#{{ $labels.reason }}

  - alert: RouseHasNoCoordinator
    expr: envoy_cluster_membership_healthy{envoy_cluster_name="rouse"} == 0
    for: 30s
    labels: { severity: critical }
    annotations:
      summary: Envoy {{ $labels.instance }} reaches no coordinator, so it serves only cached routes.
      runbook: docs/runbook.md#coordinator_unavailable

  - alert: RouseTargetIsDown
    expr: up{job=~"rouse|envoy"} == 0
    for: 2m
    labels: { severity: warning }
    annotations:
      summary: Prometheus cannot scrape {{ $labels.job }} at {{ $labels.instance }}.
      runbook: docs/runbook.md#coordinator_unavailable

  - alert: RouseLostValkey
    expr: rouse_store_up == 0
    for: 30s
    labels: { severity: critical }
    annotations:
      summary: Coordinator {{ $labels.instance }} cannot use Valkey. `rouse status` says why.
      runbook: docs/runbook.md#lease_store_unavailable

  - alert: RouseResumesAreBlocked
    # A busy system always has some resume_in_progress.
    expr: |
      sum by (obstacle) (rouse_resumes_under_way) > 0 unless on (obstacle) rouse_resumes_under_way{obstacle="resume_in_progress"}
    for: 2m
    labels: { severity: warning }
    annotations:
      summary: Resumes keep meeting {{ $labels.obstacle }}. `rouse status` names the actors.
      runbook: docs/runbook.md#{{ $labels.obstacle }}

  - alert: RouseHoldsAreLong
    # Two thirds of the default --hold.
    expr: histogram_quantile(0.99, sum by (le) (rate(rouse_hold_seconds_bucket[5m]))) > 10
    for: 10m
    labels: { severity: warning }
    annotations:
      summary: The slowest 1% of held requests wait {{ $value | humanizeDuration }} or more.
      runbook: docs/runbook.md#resume_in_progress

  - alert: RouseWaitersNearLimit
    # 80% of the default --max-waiters.
    expr: rouse_waiters > 16000
    for: 1m
    labels: { severity: warning }
    annotations:
      summary: '{{ $value }} requests are waiting on {{ $labels.instance }}.'
      runbook: docs/runbook.md#too_many_waiters

  - alert: RouseHoldersKeepDying
    expr: sum(increase(rouse_lease_takeovers_total{how!="handover"}[5m])) > 0
    for: 15m
    labels: { severity: warning }
    annotations:
      summary: Coordinators keep crashing, freezing or losing Valkey while they hold leases.
      runbook: docs/runbook.md#coordinator_unavailable

  - alert: RouseSuspendsKeepFailing
    # The window outlasts the longest backoff.
    expr: sum by (outcome) (increase(rouse_suspends_total{outcome=~"refused|unknown"}[6m])) > 0
    for: 15m
    labels: { severity: warning }
    annotations:
      summary: Suspends keep ending as {{ $labels.outcome }}. `rouse ls` names the actors.
      runbook: docs/runbook.md#suspends_fail

  - alert: RouseAccessLogIsNotRead
    # Envoy drops no line, so they fill its memory until it refuses every request.
    expr: envoy_filesystem_write_total_buffered > 16000000
    for: 1m
    labels: { severity: critical }
    annotations:
      summary: Envoy {{ $labels.instance }} holds {{ $value | humanize }} bytes of access log that it cannot write.
      runbook: docs/runbook.md#gateway_full
