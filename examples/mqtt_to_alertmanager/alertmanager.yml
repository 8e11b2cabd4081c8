route:
  receiver: operators
  group_by: [alertname, cohort]
receivers:
  - name: operators # Add email_configs, webhook_configs or the like.
