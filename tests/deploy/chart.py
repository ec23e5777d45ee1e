"""Helm, on the chart with example.yaml under whatever a test adds."""

import json
import os
import subprocess

import yaml

from tests.shared import CHECKOUT, program

CHART = CHECKOUT / "manifests/helm/strongroom"
RELEASE = "bank"
SERVICE = f"{RELEASE}-broker.strongroom.svc.cluster.local"
BUBBLEWRAP = {"broker": {"jail": "bubblewrap"}, "worker": {"jail": "bubblewrap"}}
BASES = {"broker": {"settings": {"bases": ["ab" * 32]}}}


def helm(folder, *arguments, values=(), code=0):
    """Each of `values` is a file of the chart's, or a dict. It sees no cluster but `folder`'s."""
    files = []
    for number, it in enumerate(("example.yaml", *values)):
        if isinstance(it, dict):
            (path := folder / f"values-{number}.json").write_text(json.dumps(it))
        files.append(f"--values={path if isinstance(it, dict) else CHART / it}")
    env = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig"), "PATH": os.defpath}
    argv = [program("helm"), *arguments, RELEASE, CHART, *files]
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def render(folder, *values):
    """By kind, and name less the release's."""
    text = helm(folder, "template", "--namespace=strongroom", values=values)
    return {
        (it["kind"], it["metadata"]["name"].removeprefix(f"{RELEASE}-")): it
        for it in yaml.safe_load_all(text)
        if it
    }
