# Prometheus rules. They expect the replicas to be scraped under the job name `dyncp`:
#
#   rule_files: [alerts.yaml]
#   scrape_configs:
#     - job_name: dyncp
#       authorization: {credentials_file: /secrets/token}
#       static_configs: [{targets: ["dyncp-0.dyncp:9090", "dyncp-1.dyncp:9090"]}]
groups:
  - name: dyncp
    rules:
      - alert: DyncpNoReplicaServes
        expr: absent(dyncp_serving == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica is serving plans
          description: Jobs exit after --scheduler-timeout. Start a replica, or read its log.

      - alert: DyncpReplicaDown
        expr: up{job="dyncp"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The replica at {{ $labels.instance }} does not answer"
          description: Its jobs have moved to another, if they list one. Read its log.

      - alert: DyncpPlannersDiffer
        expr: min(dyncp_planner_version) != max(dyncp_planner_version)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The replicas have different planners
          description: A job cannot fail over between them. Finish the upgrade.

      - alert: DyncpJobFailed
        expr: dyncp_job_state{state="failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Planning failed for {{ or $labels.run_name $labels.run_id }}"
          description: "`dyncp stats` shows the cause."

      - alert: DyncpJobStalled
        expr: dyncp_job_state{state="stalled"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.run_name $labels.run_id }} is stalled"
          description: "`dyncp stats` names the rank that it waits for."

      # A job that has failed over is abandoned on one replica, and alive on another.
      - alert: DyncpJobAbandoned
        expr: |
          dyncp_job_state{state="abandoned"} == 1
            unless on (run_id) dyncp_job_state{state!="abandoned"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The ranks of {{ or $labels.run_name $labels.run_id }} went away unannounced"
          description: The launch died. Read its log, and check that it was started again.

      - alert: DyncpJobPaused
        expr: dyncp_job_state{state="paused"} == 1
        for: 1h # set this above your longest evaluation or save
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.run_name $labels.run_id }} has plans and does not train"
          description: Unless it is evaluating or saving, its ranks are stuck in a collective.

      - alert: DyncpRanksWaitForData
        expr: rate(dyncp_job_wait_seconds_total[10m]) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.run_name $labels.run_id }} waits for plans or rows"
          description: If its queue is empty, give the service more CPU. If not, check the disk.

      - alert: DyncpSlowRank
        expr: dyncp_rank_slowdown > 1.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.world_rank }} on {{ $labels.host }} is slow"
          description: It takes longer than its work predicts. Check its GPU, cooling and links.
