apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        otel-train: enabled # Prometheus finds the pod by this
    spec:
      containers:
        - name: otel-train-trainer
          env:
            - {name: OTEL_TRAIN_DIR, value: /run/otel-train}
            # Or a rank would take the port while the sidecar restarts.
            - {name: OTEL_TRAIN_SERVE, value: "0"}
          volumeMounts:
            - {name: otel-train, mountPath: /run/otel-train}
      initContainers:
        # It has no probes: a startup probe would delay training, and the others can make the pod unready.
        - name: otel-train
          image: otel-train.invalid/otel-train # set yours under `images`
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          args: [serve, --dir=/run/otel-train, "--host=::", --stay-up, --linger=25]
          ports:
            - {name: otel-train, containerPort: 9464}
          volumeMounts:
            - {name: otel-train, mountPath: /run/otel-train}
          # Equal, or a Guaranteed pod would lose that class and its pinned CPUs.
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {cpu: 100m, memory: 128Mi}
          securityContext:
            runAsUser: 65532
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: otel-train
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
