"""Runs `run-tests` without importing it, or pytest, anew. That is most of a short run's time.

The runner and its templates are forked from servers, and no forked process destroys its objects
as it exits. All else is as ever. A test that is about start-up, signals to the runner or Python's
shutdown has the marker `real_command`, and so does without this.
"""

import socket
import subprocess
import sys
import tempfile
import uuid

import psutil

import warm_server

_OF_A_TEMPLATE = (
    *("commands.child", "commands.in_pytest", "execute.fork.server", "child.listing.lister"),
    *("features.lead.in_pytest.requirements", "child.listing.file_guard"),
)
_OF_A_RUNNER = (
    *("cli.main", "commands.run", "commands.list", "commands.check", "commands.report"),
    *("report.junit", "report.overviews"),
)
_RUN_THE_FILE = "import sys; exec(open(sys.argv[1]).read(), {'__name__': 'warm server'})"


class WarmCommand:
    """`environment` has the variables with which Python starts. The servers start on first use."""

    def __init__(self, environment):
        # /proc shows a fork's environment as its server's, so this is how their copies are found.
        self.tag = f"warm-{uuid.uuid4()}"
        self._environment = environment | {"SUITE_ROOT": self.tag}
        self._servers = []
        self._runners = None

    def can_serve(self, environment):
        at_start = warm_server.read_by_python_at_start
        return sys.platform == "linux" and at_start(environment) == at_start(self._environment)

    def run(self, argv, cwd, env, timeout):
        """Returns the exit code, and what it wrote to its two streams."""
        if not self._runners:
            with self._start(_OF_A_TEMPLATE) as templates:
                self._runners = self._start(_OF_A_RUNNER, templates)
        with (
            tempfile.TemporaryFile("w+", encoding="utf-8") as out,
            tempfile.TemporaryFile("w+", encoding="utf-8") as err,
        ):
            streams = out.fileno(), err.fileno()
            runner = warm_server.Copy(self._runners, streams, argv=argv, cwd=str(cwd), env=env)
            try:
                code = runner.wait(timeout)
            finally:
                runner.kill()
                runner.close()
            out.seek(0)
            err.seek(0)
            return code, out.read(), err.read()

    def is_its_own(self, pid):
        """Whether that is a server, or a server's child, which only waits for a copy."""
        servers = {server.pid for server in self._servers}
        return pid in servers or psutil.Process(pid).ppid() in servers

    def close(self):
        if self._runners:
            self._runners.close()
        for server in self._servers:
            server.wait()

    def _start(self, modules, *others):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            descriptors = [it.fileno() for it in (theirs, *others)]
            command = [sys.executable, "-c", _RUN_THE_FILE, warm_server.__file__]
            command += [",".join(map(str, descriptors)), *(f"testlanes.{it}" for it in modules)]
            nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            server = subprocess.Popen(
                command, env=self._environment, pass_fds=descriptors, **nowhere
            )
            self._servers.append(server)
        return ours
