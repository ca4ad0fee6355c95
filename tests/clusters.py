"""A Dask scheduler and its workers, on loopback."""

import json
import sys

from harness import Suite, wait_until

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    """Its processes have their own folder and environment, apart from the suite's."""

    def __init__(self, folder, *options, env=None):
        self.home = Suite(folder)
        self.home.env |= env or {}
        self.workers = {}
        self.scheduler = self._start(
            "scheduler", "--port", "0", "--scheduler-file", "where.json", *options
        )
        self.address = wait_until(self._address)

    def add_worker(self, name, *options, threads=1, **env):
        options = [*options, "--nthreads", threads, "--no-nanny", "--name", name]
        self.workers[name] = self._start(
            "worker", self.address, *options, env={"WORKER": name} | env
        )
        wait_until(lambda: "Registered to" in self.home.read(f"{self.workers[name].log}"))
        return self

    def test_processes(self):
        own = {self.scheduler.pid, *(worker.pid for worker in self.workers.values())}
        return [it for it in self.home.processes() if it.pid not in own]

    def _address(self):
        try:
            return json.loads(self.home.read("where.json"))["address"]
        except (OSError, ValueError):
            return None

    def _start(self, *arguments, env=None):
        name = f"{len(self.home.started)}.log"
        with open(self.home.root / name, "w") as log:
            command = [sys.executable, "-m", "dask"]
            process = self.home.start(
                *arguments, *LOOPBACK, command=command, env=env, stdout=log, stderr=log
            )
        process.log = name
        return process
