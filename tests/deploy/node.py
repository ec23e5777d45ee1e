"""Does a kubelet's part: starts a rendered pod's container under runc, with its security context.

Pods share this machine's network. Each has a loopback address, which stands in for 0.0.0.0.
The programs are this machine's, or those of the image unpacked at $TEST_IMAGE_ROOT.
"""

import http.client
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from tests.deploy.units import allowed_calls
from tests.shared import CHECKOUT, lacking, program
from tests.site import eventually, unique, write_files

PROFILE = json.loads((CHECKOUT / "manifests/helm/seccomp.json").read_text())
CONTAINERFILE = (CHECKOUT / "Containerfile").read_text()
HOME = re.search(r"STRONGROOM_HOME=(\S+)", CONTAINERFILE)[1]
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", CONTAINERFILE, re.MULTILINE)[1])
USER = int(re.search(r"^USER (\d+)", CONTAINERFILE, re.MULTILINE)[1])

# Stands in for a runtime's default profile, which allows Landlock but not these.
_MOUNTING = {"mount", "mount_setattr", "pivot_root", "sethostname", "umount2", "unshare"}
_DEFAULT = PROFILE | {
    "syscalls": [it | {"names": sorted({*it["names"]} - _MOUNTING)} for it in PROFILE["syscalls"]]
}


def new_ip():
    return ".".join(map(str, [127, *random.SystemRandom().sample(range(2, 250), 3)]))


class Node:
    def __init__(self):
        if os.geteuid():
            lacking("runc needs root to give a pod its users")
        self.runc = program("runc")
        program("tini")
        self.folder = Path(tempfile.mkdtemp(prefix="node-"))
        self.folder.chmod(0o711)
        self.secrets, self.hosts, self.pods = {}, {}, []
        self.profiles = {"strongroom.json": PROFILE}

    def add_stores(self, postgres, s3):
        """Makes a database, a bucket and their Secrets. Gives the broker's values for them."""
        bucket = s3.settings(name := postgres.new_database())
        files = {f"{key}-key": bucket.pop(f"{key}_key_file") for key in ("access", "secret")}
        secrets = {
            "strongroom-database": {"password": postgres.password_file.read_text()},
            "strongroom-s3": {key: (s3.top / path).read_text() for key, path in files.items()},
        }
        self.secrets |= secrets
        settings = {"database": {"url": postgres.url(name)}, "s3": bucket, "hosts": []}
        return {"broker": {"secrets": [*secrets], "settings": settings}}

    def add_profile_of_unit(self, part):
        """Gives the values that put a pod under that systemd unit's system call filter."""
        rule = {"action": "SCMP_ACT_ALLOW", "names": allowed_calls(part)}
        self.profiles[part] = PROFILE | {"syscalls": [rule]}
        return {"bubblewrap": {"seccompProfile": part}}

    def start(self, objects, part, *command, ip=None):
        """`command` replaces the container's own."""
        self.pods.append(pod := Pod(self, objects, part, ip))
        return pod.start(*command)

    def close(self):
        for it in self.pods:
            it.remove()
        shutil.rmtree(self.folder)


class Pod:
    def __init__(self, node, objects, part, ip=None):
        found = objects.get(("Pod", part)) or objects["Deployment", part]["spec"]["template"]
        self.node, self.spec, self.name = node, found["spec"], unique(part)
        (self.container,) = self.spec["containers"]
        self.security = self.spec["securityContext"] | self.container["securityContext"]
        self.ip = ip or new_ip()
        self.folder, self.process = node.folder / self.name, None
        self._first_id = 0 if self.spec.get("hostUsers", True) else (100 + len(node.pods)) << 16
        self._maps = {
            it["metadata"]["name"]: it["data"]
            for (kind, _), it in objects.items()
            if kind == "ConfigMap"
        }

    def start(self, *command):
        self.folder.mkdir()
        config = {
            "ociVersion": "1.0.2",
            "root": {"path": self._root(), "readonly": self.security["readOnlyRootFilesystem"]},
            "process": self._process(command),
            "mounts": [*self._volumes(), *self._system()],
            "linux": self._linux(),
        }
        (self.folder / "config.json").write_text(json.dumps(config))
        with (self.folder / "log").open("wb") as log:
            options = {"cwd": self.folder, "stdin": subprocess.DEVNULL, "stdout": log}
            self.process = subprocess.Popen(self._runc("run"), stderr=log, **options)
        return self

    @property
    def output(self):
        return (self.folder / "log").read_text()

    def exec(self, *command):
        def running():
            assert self.process.poll() is None, self.output
            return b'"running"' in subprocess.run(self._runc("state"), capture_output=True).stdout

        eventually(running, 60)
        done = subprocess.run([*self._runc("exec"), *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def probe(self, kind):
        """The status, or None if nothing answers."""
        assert self.process.poll() is None, self.output
        probe = self.container[f"{kind}Probe"]
        asked = probe.get("httpGet") or probe["tcpSocket"]
        (port,) = (it for it in self.container["ports"] if it["name"] == asked["port"])
        link = http.client.HTTPConnection(self.ip, port["containerPort"], timeout=20)
        with suppress(OSError), closing(link):
            link.connect()
            if "tcpSocket" in probe:
                return 200
            link.request("GET", asked["path"])
            return link.getresponse().status
        return None

    def ready(self):
        for kind in ("startup", "readiness", "liveness"):
            eventually(lambda kind=kind: self.probe(kind) == 200, 90)
        return self

    def terminate(self):
        subprocess.run([*self._runc("kill"), "TERM"], check=True)

    def remove(self):
        if self.process:
            subprocess.run(self._runc("delete", "--force"), capture_output=True)
            self.process.wait()

    def _runc(self, *words):
        return [self.node.runc, "--root", self.node.folder / "runc", *words, self.name]

    def _here(self, text):
        return text.replace("0.0.0.0", self.ip)

    def _root(self):
        root = self.folder / "root"
        (root / HOME[1:]).mkdir(parents=True, mode=0o700)
        for name in ("bin", "lib", "lib64", "sbin"):
            (root / name).symlink_to(f"usr/{name}")
        etc = {
            "etc/hosts": "".join(f"{ip} {name}\n" for name, ip in self.node.hosts.items()),
            "etc/nsswitch.conf": "hosts: files\n",
        }
        for it in (root, *write_files(root, etc).rglob("*")):
            os.lchown(it, self._first_id, self._first_id)
        os.chown(root / HOME[1:], self._first_id + USER, self._first_id + USER)
        return str(root)

    def _process(self, command):
        assert self.security["capabilities"] == {"drop": ["ALL"]}
        fields = {"status.podIP": self.ip}
        own = {
            it["name"]: it.get("value") or fields[it["valueFrom"]["fieldRef"]["fieldPath"]]
            for it in self.container["env"]
        }
        given = [*self.container.get("command", ENTRYPOINT), *self.container.get("args", [])]
        words = [re.sub(r"\$\((\w+)\)", lambda it: own[it[1]], it) for it in given]
        programs = "/opt/strongroom" if "TEST_IMAGE_ROOT" in os.environ else sys.prefix
        env = {"PATH": f"{programs}/bin:/usr/bin", "HOME": HOME, "STRONGROOM_HOME": HOME}
        env["GRPC_DNS_RESOLVER"] = "native"  # so that only /etc/hosts is asked
        return {
            "args": list(command or map(self._here, words)),
            "env": [f"{name}={value}" for name, value in (env | own).items()],
            "cwd": HOME,
            "user": {"uid": self.security["runAsUser"], "gid": self.security["runAsGroup"]},
            "capabilities": {},
            "noNewPrivileges": not self.security["allowPrivilegeEscalation"],
        }

    def _volumes(self):
        for it in self.spec["volumes"]:
            (folder := self.folder / "volumes" / it["name"]).mkdir(parents=True)
            files, mode = {}, 0o644
            if secret := it.get("secret"):
                files, mode = self.node.secrets[secret["secretName"]], secret["defaultMode"]
                files = {it["path"]: files[it["key"]] for it in secret.get("items", [])} or files
            elif "emptyDir" not in it:
                files = self._maps[it["configMap"]["name"]]
                files = {name: self._here(text) for name, text in files.items()}
            for path in (*write_files(folder, files).iterdir(), folder):
                os.chown(path, self._first_id, self._first_id + self.security["fsGroup"])
                path.chmod(0o2777 if path == folder else mode)
        for it in self.container["volumeMounts"]:
            source = self.folder / "volumes" / it["name"] / it.get("subPath", "")
            yield _bind(source, it["mountPath"], "ro" if it.get("readOnly") else "rw")

    def _system(self):
        yield {"destination": "/proc", "type": "proc", "source": "proc"}
        yield {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]}
        options = ["newinstance", "ptmxmode=0666"]
        yield {"destination": "/dev/pts", "type": "devpts", "source": "devpts", "options": options}
        yield _bind("/sys/devices/system", "/sys/devices/system")
        image = os.environ.get("TEST_IMAGE_ROOT", "")
        ours = (
            ["/opt/strongroom"] if image else sorted({sys.base_prefix, str(CHECKOUT), sys.prefix})
        )
        for it in ("/usr", "/etc/ld.so.cache", "/etc/ssl", *ours):
            yield _bind(f"{image}{it}", it)

    def _linux(self):
        chosen = self.security["seccompProfile"]
        local = chosen["type"] == "Localhost"
        linux = {
            "namespaces": [{"type": it} for it in ("pid", "ipc", "uts", "mount")],
            "seccomp": self.node.profiles[chosen["localhostProfile"]] if local else _DEFAULT,
        }
        if self._first_id:
            ids = [{"containerID": 0, "hostID": self._first_id, "size": 1 << 16}]
            linux |= {"uidMappings": ids, "gidMappings": ids}
            linux["namespaces"].append({"type": "user"})
        if self.security.get("procMount") != "Unmasked":
            linux |= {"maskedPaths": ["/proc/kcore", "/proc/keys"], "readonlyPaths": ["/proc/sys"]}
        return linux


def _bind(source, at, access="ro"):
    return {"destination": at, "type": "bind", "source": str(source), "options": ["rbind", access]}
