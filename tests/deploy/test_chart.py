"""The chart, against a real API server, its admission, its controllers and its scheduler."""

import tomllib
from contextlib import closing

import pytest
import yaml

from strongroom_attestation.sealing.cosignature import StewardKey
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.image.broker import THREADS
from strongroom_manifests.memory import sizes
from strongroom_proto.text import parse_size
from tests.deploy.chart import BASES, RELEASE, helm, render
from tests.deploy.control_plane import ControlPlane
from tests.docs.pages import blocks
from tests.shared import CHECKOUT
from tests.site import eventually

pytestmark = pytest.mark.slow

SIDECAR = {"worker": {"aesmd": {"image": "aesmd:1", "configMap": "aesmd"}}}
SCALING = {
    "broker": {"autoscaling": {"enabled": True}},
    "worker": {"autoscaling": {"enabled": True, "waitingRuns": 4}},
}
MONITORS = {"networkPolicy": {"monitors": [{"podSelector": {"matchLabels": {"app": "scraper"}}}]}}
AZURE = yaml.safe_load(dict(blocks((CHECKOUT / "docs/guides/run-on-sgx.md").read_text()))["yaml"])
AZURE_EPC = "kubernetes.azure.com/sgx_epc_mem_in_MiB"
STEWARD = str(StewardKey("bank-a", bytes(32)))
UNRELEASED = {"stewards": [STEWARD]}
RELEASED = {"threshold": 1, "root": "cd" * 32, "first_identity": "admin", "first_key": "KEY"}
SEALED = [
    "sealed.yaml",
    {"broker": {"settings": {"collateral_source": "intel", "sealed": UNRELEASED}}},
]
A_RELEASE = {
    "broker": {
        "releaseImage": "registry.example.com/strongroom:0.1.0",
        "settings": {"sealed": RELEASED | {"release": "ef" * 32}},
    }
}
SIMULATED_SEALED = ["simulation.yaml", *SEALED, {"broker": {"simulationSecret": "vendor"}}]
PROFILES = {
    "sealed on sgx": ("privileged", [*SEALED, A_RELEASE, SIDECAR]),
    "sealed in simulation": ("restricted", [*SIMULATED_SEALED, A_RELEASE]),
    "sgx": ("privileged", []),
    "sgx with its own AESM": ("privileged", [SIDECAR, SCALING, MONITORS]),
    "sgx in Kata": ("privileged", ["kata.yaml", SIDECAR]),
    "simulation": ("restricted", ["simulation.yaml"]),
    "simulation in Kata": ("restricted", ["simulation.yaml", "kata.yaml"]),
    "simulation in gVisor": ("restricted", ["simulation.yaml", "gvisor.yaml"]),
}


def settings(**them):
    return {"broker": {"settings": them}}


def test_device_plugins_names_and_the_aesm_folder_are_values(tmp_path):
    def pod(*values):
        return render(tmp_path, BASES, *values)["Deployment", "worker"]["spec"]["template"]["spec"]

    def devices(*values):
        spec = pod(SIDECAR, *values)
        limits = (
            part["resources"]["limits"] for part in spec["containers"] + spec["initContainers"]
        )
        return [{name: limit[name] for name in limit if "/" in name} for limit in limits]

    enclave, provision, epc = (f"sgx.intel.com/{name}" for name in ("enclave", "provision", "epc"))
    assert devices() == [{enclave: 1, epc: "8Gi"}, {enclave: 1, provision: 1, epc: "1Mi"}]
    assert devices(AZURE) == [{AZURE_EPC: "8192"}, {AZURE_EPC: "1"}]
    names = {"epcResource": "a.io/epc", "enclaveResource": "a.io/e", "provisionResource": "a.io/p"}
    assert devices({"worker": {"sgx": names}}) == [
        {"a.io/e": 1, "a.io/epc": "8Gi"},
        {"a.io/e": 1, "a.io/p": 1, "a.io/epc": "1Mi"},
    ]
    moved = pod({"worker": {"aesmd": {"hostPath": "/run/other"}}})
    assert moved["volumes"][-1]["hostPath"] == {"path": "/run/other", "type": "Directory"}
    assert moved["containers"][0]["volumeMounts"][-1]["mountPath"] == "/var/run/aesmd"


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ([{"image": ""}], "/image"),
        ([{"worker": {"replica": 3}}], "'replica' not allowed"),
        ([{"worker": {"enclaveMemory": "4GB"}}], "/worker/enclaveMemory"),
        ([{"worker": {"egress": [{"ports": [{"port": 443}]}]}}], "missing property 'to'"),
        ([{"worker": {"backend": "process"}}], "either a simulated root or Intel's"),
        ([{"worker": {"jail": "landlock"}}], "needs worker.jail bubblewrap"),
        (["simulation.yaml", {"worker": {"jail": "none"}}], "needs a worker.sandbox"),
        (["kata.yaml", {"worker": {"runtimeClassName": ""}}], "needs worker.runtimeClassName"),
        (["kata.yaml"], "Set worker.aesmd.image"),
        ([{"worker": {"sandbox": "gvisor", "runtimeClassName": "a"}}], "gVisor has no SGX"),
        ([{"worker": {"aesmd": {"image": "aesmd:1"}}}], "worker.aesmd.configMap"),
        ([{"worker": {"sgx": {"epcResource": ""}}}], "/worker/sgx/epcResource"),
        ([{"worker": {"sgx": {"enclaveResource": "memory"}}}], "/worker/sgx/enclaveResource"),
        ([{"worker": {"sgx": {"epcResource": AZURE_EPC}}}], "Set worker.sgx.epcUnit"),
        ([{"worker": {"aesmd": {"hostPath": "/run/aesm.socket"}}}], "is the folder"),
        ([{"worker": {"envSecret": "strongroom-s3"}}], "cannot share a Secret"),
        ([SCALING, {"worker": {"replicas": 21}}], "cannot be above"),
        ([settings(listen="0.0.0.0:1")], "The chart sets listen"),
        ([settings(custody={"master_key": "file"})], "need broker.masterKeysSecret"),
        ([settings(database={"url": "postgresql://a:b@db/c"})], "has a password"),
        ([settings(gateway_proxy="http://a:b@proxy:3128")], "has a password"),
        ([settings(hosts=["a'; reboot '"])], "/broker/settings/hosts/0"),
        (["sealed.yaml"], "missing property 'stewards'"),
        ([*SEALED, settings(sealed={"stewards": ["a'; reboot '"]})], "/sealed/stewards/0"),
        (SEALED, "is never converted"),
        ([*SEALED, A_RELEASE, settings(custody={"master_key": "vault"})], "is its stewards"),
        ([*SEALED, A_RELEASE, SCALING], "serves at a time"),
        ([*SEALED, A_RELEASE, {"broker": {"upgradeDatabase": True}}], "upgrades its own"),
        ([*SEALED, A_RELEASE, settings(sealed={"public_cas": "a.pem"})], "an absolute path"),
        ([*SEALED, A_RELEASE, {"image": "strongroom:2"}], "built from another image"),
        (["simulation.yaml", *SEALED, A_RELEASE], "needs broker.simulationSecret"),
        ([*SEALED, A_RELEASE, {"broker": {"jail": "landlock"}}], "needs broker.jail bubblewrap"),
        ([*SEALED, A_RELEASE, settings(collateral_source="")], "collateral_source"),
        (
            [SEALED[1], A_RELEASE, settings(custody=None, sealed={"public_cas": "/a.pem"})],
            "off the nodes with SGX",
        ),
    ],
)
def test_bad_values_are_refused(tmp_path, values, reason):
    assert reason in helm(tmp_path, "template", values=[BASES, *values], code=1)


def test_settings_reach_the_broker_as_they_were_given(tmp_path):
    given = {"output_bytes": 1 << 40, "nonce_seconds": 0.5, "collateral_ca": 'é "\\\x7f<{{'}
    found = render(tmp_path, BASES, settings(**given), {"ipFamily": "IPv6"})
    document = tomllib.loads(found["ConfigMap", "broker"]["data"]["broker.toml"])
    read = Settings.model_validate(document).model_dump()
    assert read.items() >= (given | {"listen": "[::]:7443", "drain_seconds": 300}).items()
    assert read["hosts"] == ["strongroom.example.com", "bank-broker.strongroom.svc.cluster.local"]
    before = render(tmp_path, BASES, {"ipFamily": "IPv6"})
    assert found["Deployment", "broker"] != before["Deployment", "broker"]


def test_the_port_for_http_is_in_the_service_and_open_only_to_clients(tmp_path):
    def admitted(found):
        rules = found["NetworkPolicy", "broker"]["spec"]["ingress"]
        return [rule["from"] for rule in rules if rule["ports"][0]["port"] == 8443]

    given, clients = settings(http="0.0.0.0:8443"), [{"ipBlock": {"cidr": "192.0.2.0/24"}}]
    found = render(tmp_path, BASES, given, {"networkPolicy": {"clients": clients}})
    assert tomllib.loads(found["ConfigMap", "broker"]["data"]["broker.toml"])["http"]
    assert [port["port"] for port in found["Service", "broker"]["spec"]["ports"]] == [7443, 8443]
    assert admitted(found) == [clients]
    assert admitted(render(tmp_path, BASES, given, {"networkPolicy": {"clients": []}})) == []


def test_a_sealed_broker_on_sgx_asks_for_its_enclaves_size_and_has_an_aesm(tmp_path):
    found = render(tmp_path, BASES, *SEALED, A_RELEASE)
    document = tomllib.loads(found["ConfigMap", "broker"]["data"]["broker.toml"])
    sealed = Settings.model_validate(document).sealed
    size = sizes(parse_size(sealed.memory), THREADS, sealed.edmm, 2).footprints["sgx"]
    pod = found["Deployment", "broker"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    wanted = {"sgx.intel.com/enclave": 1, "sgx.intel.com/epc": f"{size >> 30}Gi"}
    assert container["resources"]["limits"].items() >= wanted.items()
    assert "--backend=sgx" in container["args"]
    assert "/var/run/aesmd" in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert "affinity" not in pod


def test_a_worker_reaches_only_brokers_and_dns_and_no_rule_is_open_to_all(tmp_path):
    def policies(*values):
        found = render(tmp_path, BASES, *values).items()
        return {name: it["spec"] for (kind, name), it in found if kind == "NetworkPolicy"}

    usual = policies()
    assert usual["deny"].keys() == {"podSelector", "policyTypes"}
    assert "ingress" not in usual["worker"]
    to_brokers, to_dns = usual["worker"]["egress"]
    assert to_brokers["to"] == [{"podSelector": usual["broker"]["podSelector"]}]
    assert [it["port"] for it in to_brokers["ports"] + to_dns["ports"]] == [7443, 53, 53]
    assert policies(MONITORS)["worker"]["ingress"][0]["ports"][0]["port"] == 9464
    for spec in policies({"networkPolicy": {"clients": [], "dns": []}}).values():
        assert spec["policyTypes"] == ["Ingress", "Egress"]
        assert all(it["from"] for it in spec.get("ingress", []))
        assert all(it["to"] for it in spec.get("egress", []))


# The tests that need it come last, as it uses the processor for as long as it runs.
@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    with closing(ControlPlane(tmp_path_factory.mktemp("kube"))) as plane:
        plane.start()
        for name in ("kata-qemu", "gvisor"):
            body = {"metadata": {"name": name}, "handler": name}
            plane.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", body)
        yield plane


@pytest.mark.parametrize("profile", PROFILES)
def test_each_profile_installs_and_its_pods_are_admitted(kube, profile):
    level, values = PROFILES[profile]
    namespace = kube.namespace(level)
    kube.install(namespace, *values, BASES)
    for part in ("broker", "worker"):
        assert eventually(lambda part=part: kube.pods(namespace, part), 60)
    # Helm might let an unknown field by, so the server sees each object again, strictly.
    for (kind, _), it in render(kube.folder, *values, BASES).items():
        group = f"apis/{it['apiVersion']}" if "/" in it["apiVersion"] else "api/v1"
        plural = f"{kind.lower()}s".replace("policys", "policies")
        path = f"/{group}/namespaces/{namespace}/{plural}/{it['metadata'].pop('name')}"
        kube.call("PATCH", path, it | {"metadata": it["metadata"] | {"namespace": namespace}})


def test_admission_is_on_and_bubblewrap_is_beyond_restricted(kube):
    kube.install(namespace := kube.namespace("restricted"), SIDECAR, BASES)

    def refusal():
        path = f"/apis/apps/v1/namespaces/{namespace}/deployments/{RELEASE}-worker"
        conditions = kube.call("GET", path)["status"].get("conditions", [])
        return next((it["message"] for it in conditions if it["type"] == "ReplicaFailure"), "")

    assert "violates PodSecurity" in (message := eventually(refusal, 60))
    assert "procMount" in message
    assert not any(it in message for it in ("capabilities", "privileged", "seccomp", "runAs"))


def test_setup_gives_way_to_brokers_and_a_forgetful_upgrade_cannot_delete_them(kube):
    namespace = kube.namespace("restricted")
    assert "sh /setup/run" in kube.install(namespace)
    assert kube.pods(namespace, "setup")
    kube.install(namespace, "simulation.yaml", BASES)
    assert not kube.pods(namespace, "setup")
    assert "would delete the brokers" in kube.install(namespace, "simulation.yaml", code=1)
    eventually(lambda: len(kube.pods(namespace, "broker")) == 2, 60)


def test_a_sealed_broker_is_replaced_though_no_new_pod_is_ready_and_can_be_evicted(kube):
    namespace = kube.namespace("restricted")
    top = f"/api/v1/namespaces/{namespace}/pods"

    def brokers():
        return {pod["metadata"]["name"] for pod in kube.pods(namespace, "broker")}

    def deploy(*values):
        """Gives the new pods. As in a real cluster, one of them is ready."""
        before = brokers()
        kube.install(namespace, *SIMULATED_SEALED, BASES, A_RELEASE, *values)
        eventually(lambda: len(now := brokers()) == 2 and not now & before, 60)
        running = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        kube.call("PATCH", f"{top}/{(serving := min(brokers()))}/status", {"status": running})
        return serving

    deploy()
    serving = deploy(settings(max_runs=7))
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": serving}}
    kube.call("POST", f"{top}/{serving}/eviction", eviction, [201])

    next_release = {"image": "strongroom:2"}, settings(sealed={"release": ""})
    notes = kube.install(namespace, *SIMULATED_SEALED, BASES, A_RELEASE, *next_release)
    assert "sh /setup/run" in notes
    assert kube.pods(namespace, "setup")
    eventually(lambda: not brokers(), 60)


def test_workers_go_where_there_is_epc_and_brokers_elsewhere_and_leave_one_at_a_time(kube):
    sgx = {"sgx.intel.com/enclave": "110", "sgx.intel.com/epc": "12Gi"}
    for name, extra, labels in (
        ("plain", {}, {}),
        ("sgx", sgx, {"intel.feature.node.kubernetes.io/sgx": "true"}),
        ("unlabelled-sgx", sgx, {}),
    ):
        labels |= {"kubernetes.io/hostname": name, "test": "placing"}
        room = {"cpu": "64", "memory": "256Gi", "pods": "110"} | extra
        node = {"metadata": {"name": name, "labels": labels}, "status": {"capacity": room}}
        taint = {"key": "placing", "effect": "NoSchedule"}  # keeps other tests' pods off
        kube.call("POST", "/api/v1/nodes", node | {"spec": {"taints": [taint]}})
    namespace, tolerant = kube.namespace("privileged"), {"tolerations": [{"operator": "Exists"}]}

    def nodes(part):
        return sorted(it["spec"].get("nodeName", "") for it in kube.pods(namespace, part))

    values = {"broker": tolerant | {"replicas": 0}, "worker": tolerant | {"replicas": 3}}
    kube.install(namespace, BASES, values)
    eventually(lambda: nodes("worker") == ["", "sgx", "unlabelled-sgx"], 60)  # 8Gi of EPC each
    kube.install(namespace, BASES, values, {"broker": {"replicas": 2}})
    eventually(lambda: nodes("broker") == ["plain", "plain"], 60)

    top = f"namespaces/{namespace}"
    names = [it["metadata"]["name"] for it in kube.pods(namespace, "broker")]
    running = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    for name in names:
        kube.call("PATCH", f"/api/v1/{top}/pods/{name}/status", {"status": running})
    budget = f"/apis/policy/v1/{top}/poddisruptionbudgets/{RELEASE}-broker"
    eventually(lambda: kube.call("GET", budget)["status"]["disruptionsAllowed"] == 1, 60)
    for name, status in zip(names, (201, 429), strict=True):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        kube.call("POST", f"/api/v1/{top}/pods/{name}/eviction", eviction, [status])


def test_workers_are_placed_by_azures_resource_with_the_values_on_its_page(kube):
    room = {"cpu": "64", "memory": "256Gi", "pods": "110", AZURE_EPC: "16384"}
    taint = {"key": "azure", "effect": "NoSchedule"}
    # The label keeps off other tests' brokers, beside which no worker may be.
    labels = {"kubernetes.io/hostname": "azure", "intel.feature.node.kubernetes.io/sgx": "true"}
    node = {"metadata": {"name": "azure", "labels": labels}}
    kube.call(
        "POST", "/api/v1/nodes", node | {"spec": {"taints": [taint]}, "status": {"capacity": room}}
    )
    worker = {"tolerations": [{"operator": "Exists"}], "replicas": 3}
    values = {"broker": {"replicas": 0}, "worker": worker}
    kube.install(namespace := kube.namespace("privileged"), BASES, AZURE, values)

    def nodes():
        return sorted(pod["spec"].get("nodeName", "") for pod in kube.pods(namespace, "worker"))

    eventually(lambda: nodes() == ["", "azure", "azure"], 60)  # 8192 MiB of EPC each
