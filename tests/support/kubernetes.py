"""A real API server with etcd, and the real clients. There are no controllers and no kubelet."""

import json
import subprocess

import yaml

from tests.support.system import ROOT, wait_for

CHART = ROOT / "deploy/helm/otel-train"
IMAGE = "image.repository=registry.example.com/otel-train"
SERVER = "https://127.0.0.1:6443"


def run(*command, input=None, check=True):
    result = subprocess.run([str(part) for part in command], input=input, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stderr
    return result


def objects_in(text):
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]


def kustomize(folder):
    return objects_in(run("kubectl", "kustomize", folder).stdout)


def only(objects, kind):
    (found,) = [one for one in objects if one["kind"] == kind]
    return found


def pod_from(template, name="job"):
    return {**template, "apiVersion": "v1", "kind": "Pod", "metadata": {**template.get("metadata", {}), "name": name}}


class ApiServer:
    """Start it on a private network, as its ports are fixed."""

    def __init__(self, processes, folder):
        self._folder = folder
        key = folder / "service-account.key"
        run("openssl", "genrsa", "-out", key, "2048")
        (folder / "tokens.csv").write_text("admin,admin,1,system:masters\n")
        processes.start(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            *(f"--{name}-client-urls=http://127.0.0.1:2379" for name in ("listen", "advertise")),
            "--listen-peer-urls=http://127.0.0.1:2380",
        )
        server = processes.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--cert-dir={folder}", f"--token-auth-file={folder / 'tokens.csv'}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.98.0.0/24"),
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        )
        self._config = self.kubeconfig("admin", "admin")
        wait_for(lambda: server.poll() is not None or self.kubectl("get", "--raw=/readyz", check=False).stdout, 120)
        assert server.poll() is None, server.log

    def kubeconfig(self, name, token):
        cluster = {"server": SERVER, "certificate-authority": str(self._folder / "apiserver.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self._folder / f"{name}.kubeconfig"
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        return path

    def kubectl(self, *arguments, **options):
        return run("kubectl", f"--kubeconfig={self._config}", f"--cache-dir={self._folder}", *arguments, **options)

    def helm(self, *arguments):
        return run("helm", f"--kubeconfig={self._config}", *arguments).stdout

    def add_namespace(self, name, level="restricted"):
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        self.create(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        self.create(name, {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})

    def create(self, namespace, document, *options):
        """Returns the object as it was stored. A warning is an error."""
        command = ["create", f"--namespace={namespace}", "--warnings-as-errors", "--output=json", "--filename=-"]
        return json.loads(self.kubectl(*command, *options, input=json.dumps(document)).stdout)

    def admit(self, namespace, document, *options):
        return self.create(namespace, document, "--dry-run=server", *options)

    def mark_running(self, pod, address):
        status = {"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}}
        place = f"--namespace={pod['metadata']['namespace']}"
        self.kubectl("patch", "pod", pod["metadata"]["name"], place, "--subresource=status", "-p", json.dumps(status))
