# Written by deploy/generate.py from deploy/prometheus/alerts.yml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: bonsaiq
spec:
  # Every API replica reports the whole fleet, so its figures are combined with max, never with sum.
  groups:
    - name: bonsaiq
      rules:
        - alert: BonsaiqNoApi
          expr: max by (namespace) (up{job="bonsaiq-api"}) == 0 or absent(up{job="bonsaiq-api"})
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No API replica can be scraped.
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqRedisDown
          expr: max by (namespace) (bonsaiq_redis_up) == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: No API replica reaches Redis.
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqRedisRefuses
          expr: min by (namespace, fault) (bonsaiq_redis_fault{fault!="unreachable"}) == 1
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: Redis answers, but takes no jobs ({{ $labels.fault }}).
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqNoWorker
          # A model that was retired keeps its name in Redis, so it counts only while jobs wait for it.
          expr: |
            (
              max by (namespace, model) (bonsaiq_workers) == 0
              and max by (namespace, model) (bonsaiq_num_requests_waiting) > 0
            )
            or (max by (namespace) (bonsaiq_redis_up) == 1 unless max by (namespace) (bonsaiq_workers) > 0)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No worker takes jobs{{ with $labels.model }} for {{ . }}{{ end }}.
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqQueueGrowing
          expr: |
            max by (namespace, model) (bonsaiq_num_interactive_requests_waiting)
              > max by (namespace, model) (bonsaiq_slots)
            and max by (namespace, model) (deriv(bonsaiq_num_interactive_requests_waiting[10m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The queue of {{ $labels.model }} is longer than its slots, and growing.
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqWorkerStuck
          # A worker that stays stuck exits, so the alert has to outlast the state.
          expr: max by (namespace, instance) (max_over_time(bonsaiq_worker_state{state="stuck"}[10m])) == 1
          labels: {severity: warning}
          annotations:
            summary: Worker {{ $labels.instance }} made no progress for a whole lease.
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqFailovers
          expr: max by (namespace, model) (increase(bonsaiq_lost_workers_total[30m])) > 1.5
          labels: {severity: warning}
          annotations:
            summary: More than one worker of {{ $labels.model }} died within half an hour.
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqErrors
          expr: |
            sum by (namespace) (rate(bonsaiq_http_responses_total{status=~"5..", route!~".*/(health|readyz|livez|metrics)"}[5m]))
              / sum by (namespace) (rate(bonsaiq_http_responses_total{route!~".*/(health|readyz|livez|metrics)"}[5m]))
              > 0.05
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: Over 5% of responses are server errors.
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqJobsFailing
          expr: |
            max by (namespace, model) (rate(bonsaiq_jobs_total{status="failed"}[10m]))
              / sum by (namespace, model) (max by (namespace, model, status) (rate(bonsaiq_jobs_total[10m])))
              > 0.05
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Over 5% of the jobs of {{ $labels.model }} fail.
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqKvFull
          expr: max by (namespace, instance) (bonsaiq_worker_kv_cache_usage_perc) > 0.9
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Jobs hold over 90% of the KV pages of {{ $labels.instance }}.
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqStoreFailing
          expr: max by (namespace, instance) (avg_over_time(bonsaiq_worker_store_failing[10m])) > 0.5
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The prompt store of {{ $labels.instance }} fails, so prompts are read again.
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqTenantStarved
          expr: |
            max by (namespace, tenant) (bonsaiq_tenant_unserved_seconds) > 300
            and on (namespace) max by (namespace) (bonsaiq_num_requests_running) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Tenant {{ $labels.tenant }} waits without a slot while others are served.
            runbook: docs/monitoring.md#alerts

        - alert: BonsaiqRedisMemory
          expr: max by (namespace) (bonsaiq_redis_memory_bytes / (bonsaiq_redis_memory_limit_bytes > 0)) > 0.8
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Redis has used over 80% of its memory limit.
            runbook: docs/monitoring.md#alerts
