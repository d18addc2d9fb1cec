mode: training
replicas: 2
image: {repository: registry.example/lossd}
auth: {tokenSecret: token, allowPlainText: true}
gpus: {count: 0}
storage: {size: 1Ti, className: fast}
shutdown: {checkpointSeconds: 900}
disruptionBudget: {maxUnavailable: 0}
extraArgs: [--checkpoint_interval=1h]
