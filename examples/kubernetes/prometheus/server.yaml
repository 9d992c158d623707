apiVersion: v1
kind: ServiceAccount
metadata:
  name: otel-train-prometheus
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: otel-train-prometheus
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: otel-train-prometheus
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: otel-train-prometheus}
subjects:
  - {kind: ServiceAccount, name: otel-train-prometheus}
---
apiVersion: v1
kind: Service
metadata:
  name: otel-train-prometheus
spec:
  selector: {app: otel-train-prometheus}
  ports:
    - {name: web, port: 9090}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: otel-train-prometheus
spec:
  selector:
    matchLabels: {app: otel-train-prometheus}
  template:
    metadata:
      labels: {app: otel-train-prometheus}
    spec:
      serviceAccountName: otel-train-prometheus
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: prometheus
          image: prom/prometheus:v3.5.0
          args: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
          ports:
            - {name: web, containerPort: 9090}
          volumeMounts:
            - {name: config, mountPath: /etc/prometheus}
            - {name: rules, mountPath: /etc/otel-train}
            - {name: data, mountPath: /prometheus}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: config, configMap: {name: otel-train-prometheus}}
        - {name: rules, configMap: {name: otel-train-rules}}
        - {name: data, emptyDir: {}} # lost with the pod: use a volume claim to keep history
