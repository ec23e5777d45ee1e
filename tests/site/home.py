"""A site's folder and settings."""

import copy
import json
import os
import re
import shutil
import subprocess
import tomllib
from functools import cached_property

import pytest
import tomli_w

from strongroom_host.blobs import Blobs
from strongroom_host.broker.app import cluster_move
from strongroom_host.broker.settings.cluster import Stores
from strongroom_host.broker.settings.measured import LAUNCHERS, OPERATORS
from strongroom_manifests.gramine import LIBOS, LOADER
from tests.site.helpers import free_port
from tests.stewards import Steward

_CAS = "public-cas.pem", "destination-cas.pem"


class Home:
    out_of_date = False  # whether its simulated machines are, as most real ones are
    forks = False  # whether commands skip their imports, which no benchmark may
    fills_in_names = False  # whether commands are given the fingerprints that a sealed broker needs

    def __init__(self, folder, backend="process"):
        self.folder, self.home, self.backend = folder, folder / "home", backend
        inherited = (it for it in os.environ if not it.startswith(("STRONGROOM_", "UV_", "PIP_")))
        self.env = {name: os.environ[name] for name in inherited} | {
            "STRONGROOM_HOME": str(self.home),
            "STRONGROOM_BACKEND": backend,
            "UV_CACHE_DIR": str(folder / "uv-cache"),
            "XDG_CONFIG_HOME": str(folder / "no-config"),
        }
        self.process = None
        self.script_agent = None
        self.postgres = self.s3 = self.database = self.behind = None

    @cached_property
    def stewards(self):
        """None, unless it is sealed."""
        return [
            Steward(home, self.env, self.forks) for home in sorted(self.home.glob("stewards/*"))
        ]

    @classmethod
    def copy_of(cls, template, folder, backend, **settings):
        """`init` takes seconds, so most tests start from a copy of what it made."""
        site = cls(folder, backend)

        def link(source, target):
            (os.link if re.search("/(images|releases)/", source) else shutil.copy2)(source, target)

        shutil.copytree(
            template, site.home, copy_function=link, ignore=shutil.ignore_patterns("workers")
        )
        if (cache := template / "workers").exists():  # with the hard links that are inside it
            subprocess.run(["cp", "-a", cache, site.home], check=True)
        site.address = f"127.0.0.1:{free_port()}"
        # Most tests count enclaves or launches, so they have no pools unless they ask.
        site.configure(listen=site.address, **{"pool_ceiling": 0} | settings)
        profile = site.home / "profiles/admin.json"
        profile.write_text(json.dumps(json.loads(profile.read_text()) | {"address": site.address}))
        return site

    def moved(self, postgres=None, s3=None):
        """To those servers, where `database` is also its prefix in the bucket."""
        if postgres:
            self.postgres, self.s3, self.database = postgres, s3, postgres.new_database()
            to = Stores(database=postgres.settings(self.database), s3=s3.settings(self.database))
            cluster_move.move(self.home / "broker", to, lambda _: None)
        return self

    def sibling(self, folder, **settings):
        """Another broker of this cluster, given only what the manual says it needs."""
        other = copy.copy(self)
        other.folder, other.home, other.process = folder, folder / "home", None
        other.behind = None
        other.env = self.env | {"STRONGROOM_HOME": str(other.home)}
        (other.home / "broker").mkdir(parents=True)
        for name in ("broker.toml", "master-keys.json", "simulation.json", *_CAS):
            if (path := self.home / "broker" / name).exists():
                shutil.copy(path, other.home / "broker")
        if self.stewards:
            releases = (site.home / "broker/releases" for site in (self, other))
            shutil.copytree(*releases, copy_function=os.link)
            other.stewards = []
        other.address = f"127.0.0.1:{free_port()}"
        other.configure(listen=other.address, **settings)
        other.take_profiles(self)
        return other

    def take_profiles(self, source):
        shutil.copytree(source.home / "profiles", self.home / "profiles", dirs_exist_ok=True)
        for it in self.home.glob("profiles/*.json"):
            it.write_text(json.dumps(json.loads(it.read_text()) | {"address": self.address}))

    def configure(self, **settings):
        if self.stewards and (measured := settings.keys() - OPERATORS - LAUNCHERS):
            pytest.skip(f"On a sealed broker, {min(measured)} changes only with a new release.")
        self.write_settings(**settings)

    def write_settings(self, **settings):
        path = self.home / "broker/broker.toml"
        path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | settings))

    def variant_base(self, **changes):
        """Stores a base that differs from the first listed in one byte, and in those fields.

        Returns the digests of both.
        """
        settings = tomllib.loads((self.home / "broker/broker.toml").read_text())
        blobs = Blobs(self.home / "broker/images")
        fields = json.loads(blobs.read(settings["bases"][0])) | changes
        files = fields["layer"]["files"]
        files["python/python3"] = blobs.put(blobs.read(files["python/python3"]) + b"\0")
        if fields["gramine"]:
            files.setdefault(LIBOS, files["python/python3"])
            files.setdefault(LOADER, files["python/python3"])
        return settings["bases"][0], blobs.put(json.dumps(fields).encode())
