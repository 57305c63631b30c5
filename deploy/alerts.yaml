# Prometheus rules. Scrape /metrics of the web app and of each probe port, under the job name `chatplate`.
# Give the web app's scrape a read token, or its figures leave out private checkpoints.
# Every web replica reports the same figures from the store, hence max.
groups:
  - name: chatplate
    rules:
      - alert: ChatplateProcessDown
        expr: up{job="chatplate"} == 0
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} does not answer. If it is the web app, look at the store too."
      - alert: ChatplateNoWorker
        expr: max by (queue) (chatplate_workers) == 0
        for: 10m
        annotations:
          summary: "No {{ $labels.queue }} worker is alive."
      - alert: ChatplateQueueStalled
        expr: max(chatplate_jobs{state="queued"}) > 0 and max(delta(chatplate_jobs{state="done"}[3h])) <= 0
        for: 3h
        annotations:
          summary: Jobs wait, and none has been done for three hours. See `chatplate jobs list`.
      - alert: ChatplateJobsFailing
        expr: >-
          sum(increase(chatplate_worker_jobs_total{state="failed"}[1h])) > 3 and
          sum(increase(chatplate_worker_jobs_total{state="failed"}[1h]))
          > 0.25 * sum(increase(chatplate_worker_jobs_total[1h]))
        annotations:
          summary: Over a quarter of the last hour's jobs failed. The `code` label says why.
      - alert: ChatplatePullRequestsFailing
        expr: max(delta(chatplate_proposals{state="failed"}[1h])) > 0
        annotations:
          summary: A pull request could not be sent. See `chatplate prs list`, and check the write token.
      - alert: ChatplateOwnersDeclining
        expr: max(delta(chatplate_proposals{state="closed"}[1d])) > 3
        annotations:
          summary: Owners are closing pull requests. Run `chatplate prs pause`, and read what they wrote.
