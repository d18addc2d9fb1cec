apiVersion: v2
name: lossd
description: Losses, embeddings and their gradients for training code, over gRPC
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
