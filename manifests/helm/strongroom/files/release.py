"""Run by the setup pod: builds a sealed broker's release from this image and the chart's settings.

Given the image's name, it prints the values that name that release.
"""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import tomli_w

home = Path(os.environ["STRONGROOM_HOME"])
settings_file, profile_file = home / "broker/broker.toml", home / "profiles/admin.json"

settings = tomllib.loads(Path("/setup/broker.toml").read_text())
if not settings["bases"]:  # a new installation, so the rest is what `init` has just chosen
    first = tomllib.loads(settings_file.read_text())
    settings["bases"] = first["bases"]
    settings["sealed"] = first["sealed"] | settings["sealed"]
settings_file.parent.mkdir(exist_ok=True)
settings_file.write_text(tomli_w.dumps(settings))

upgrade = subprocess.run(["strongroom", "upgrade", "--json"], stdout=subprocess.PIPE, text=True)  # noqa: S607
if upgrade.returncode:
    sys.exit(upgrade.stdout)
release, built = json.loads(upgrade.stdout), tomllib.loads(settings_file.read_text())

if profile_file.exists():  # it is to be used from outside, and with this release
    host = settings["hosts"][0]
    address = f"[{host}]:7443" if ":" in host else f"{host}:7443"
    changes = {"address": address, "measurement": release["measurement"]}
    profile_file.write_text(json.dumps(json.loads(profile_file.read_text()) | changes))

simulated = "SIMULATED. " * release["simulated"]
print(f"{simulated}Once the brokers run, each steward approves the release:", file=sys.stderr)
approve = "strongroom steward approve {measurement} --token {steward_token}"
print(approve.format_map(release), file=sys.stderr)
chosen = ("threshold", "root", "first_identity", "first_key", "mcp", "release")
sealed = {name: built["sealed"][name] for name in chosen}
values = {"releaseImage": sys.argv[1], "settings": {"bases": built["bases"], "sealed": sealed}}
print(json.dumps({"broker": values}))
