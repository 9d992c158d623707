# kubectl apply -k examples/kubernetes/indexed-job
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
# For a script that does not call the library, take deploy/kustomize-auto.
components: [../../../deploy/kustomize]
images:
  - {name: otel-train.invalid/otel-train, newName: registry.example.com/otel-train, newTag: 0.2.0}
