"""A sealed site's stewards, each a real service with a home of its own."""

import json
import os
import subprocess
from functools import partial

from tests import forks


class Steward:
    def __init__(self, home, env, forking=True):
        self.home, self.name, self.process = home, home.name, None
        self.env, self._forking = env | {"STRONGROOM_HOME": str(home)}, forking

    def cli(self, *arguments, code=0):
        self.home.mkdir(parents=True, exist_ok=True)
        done = forks.run(["steward", *arguments], self.env, self.home)
        done.text = (done.stdout + done.stderr).decode()
        assert done.returncode == code, done.text
        return done

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def start(self, *arguments):
        if not self.process or self.process.poll() is not None:
            arguments, log = ["steward", "serve", *arguments], self.home / "serve.log"
            if self._forking:
                self.process = forks.Fork(arguments, self.env, [os.devnull, log, log])
            else:
                with log.open("ab") as output:
                    popen = partial(subprocess.Popen, env=self.env, stdout=output, stderr=output)
                    self.process = popen([*forks.COMMAND, *arguments])
        return self

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            assert (code := self.process.wait(30)) == 0, f"It ended with {code}.\n{self.output}"
        assert "Traceback" not in self.output, self.output

    @property
    def output(self):
        log = self.home / "serve.log"
        return log.read_text() if log.exists() else ""


def seal(site, count, threshold, *options):
    """Makes the site's broker and its stewards, as the docs say to, and starts none of them."""
    names = [f"bank-{letter}" for letter in "abcdefg"[:count]]
    made = [Steward(site.home / "stewards" / name, site.env) for name in names]
    keys = [each.json("init", "--simulation", "--name", each.name)["key"] for each in made]
    council = "--stewards", ",".join(keys), "--threshold", threshold
    return site.json("init", "--simulation", *council, "--listen", site.address, *options)
