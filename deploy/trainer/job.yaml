# Two trainers under torchrun, for the release "embank" in the same namespace.
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: trainer}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0 # One rank cannot rejoin the others' DistributedDataParallel by itself.
  template:
    spec:
      subdomain: trainer
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: embank:0.2.0-trainer
          command: [torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(NODE_RANK)
            - --master-addr=trainer-0.trainer
            - --master-port=29500
            - /app/train.py
          envFrom:
            - configMapRef: {name: embank-addresses}
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: EMBANK_TOKEN
              valueFrom:
                secretKeyRef: {name: embank-tokens, key: token}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
