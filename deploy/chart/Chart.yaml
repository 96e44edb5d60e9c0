apiVersion: v2
name: embank
description: A sharded gRPC parameter server for embedding tables
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.28.0-0" # A shard takes its number from the label apps.kubernetes.io/pod-index.
