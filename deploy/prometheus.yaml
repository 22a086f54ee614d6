global:
  scrape_interval: 5s

scrape_configs:
  - job_name: inference
    dns_sd_configs: [{names: [inference], type: A, port: 9464, refresh_interval: 5s}]
  - job_name: trainer
    static_configs: [{targets: ["trainer:9464"]}]
