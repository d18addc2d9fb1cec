"""Builds the CPU image with buildah, and runs it on a network that has only loopback."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from .tools import ROOT, attempt, eventually, run, started

CACHE = Path(os.environ["LOSSD_DEPLOY_CACHE"])
BASE, BUILDER, IMAGE = (f"localhost/{name}" for name in ("debian", "lossd-build", "lossd"))

# buildah keeps the build's compiler cache under TMPDIR. chroot needs no container runtime.
BUILDAH = ["env", f"TMPDIR={CACHE}/tmp", "BUILDAH_ISOLATION=chroot", "buildah"]
BUILDAH += [f"--root={CACHE}/images", f"--runroot={CACHE}/run"]


def make_base():
    """Debian 12 from its packages, so that no image registry is needed."""
    if attempt(*BUILDAH, "inspect", "--type=image", BASE).returncode == 0:
        return
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        root = f"{folder}/root"
        run("debootstrap", "--variant=minbase", "bookworm", root, timeout=1800)
        # Whom this machine trusts, in case its packages come through a proxy.
        authorities = Path(root, "usr/local/share/ca-certificates")
        authorities.mkdir(parents=True)
        shutil.copy("/etc/ssl/certs/ca-certificates.crt", authorities / "host.crt")
        container = run(*BUILDAH, "from", "scratch").strip()
        run(*BUILDAH, "add", container, root, "/")
    path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    run(*BUILDAH, "config", f"--env=PATH={path}", container)
    run(*BUILDAH, "commit", "--format=docker", "--rm", container, BASE)


def build_image():
    """Returns its configuration."""
    (CACHE / "tmp").mkdir(parents=True, exist_ok=True)
    make_base()
    build = [*BUILDAH, "build", "--layers", "--force-rm", "--pull-never", "--network=host"]
    build += ["--format=docker"]  # The OCI format has no health check.
    build += [f"--build-arg={name}={BASE}" for name in ("BUILD_IMAGE", "RUNTIME_IMAGE")]
    # The first stage has a name, so that pruning spares its layers.
    run(*build, "--target=build", f"--tag={BUILDER}", ROOT, timeout=3600)
    run(*build, f"--tag={IMAGE}", ROOT, timeout=900)
    run(*BUILDAH, "rmi", "--prune")
    return json.loads(run(*BUILDAH, "inspect", "--type=image", IMAGE))["Docker"]["config"]


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            yield child
            yield from descendants(child)


class Container:
    """Its commands share a file system and a network. Nothing outside can reach its ports."""

    def __init__(self, config, stack):
        self.config, self.stack = config, stack
        self.options = []  # Of `buildah run`.
        self.name = run(*BUILDAH, "from", "--pull-never", IMAGE).strip()
        stack.callback(run, *BUILDAH, "rm", self.name)
        # Unlike Docker, buildah puts the image's own volume over one that is mounted there.
        run(*BUILDAH, "config", "--volume=-", self.name)
        holder = ["unshare", "--net", "sh", "-ec", "ip link set lo up; echo up; exec cat"]
        network = stack.enter_context(
            started(*holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert network.stdout.readline() == "up\n"
        self.on_network = ["nsenter", f"--target={network.pid}", "--net"]

    def command(self, *words):
        buildah_run = [*BUILDAH, "run", "--network=host", *self.options, self.name, "--"]
        return [*self.on_network, *buildah_run, *words]

    def attempt(self, *words):
        return attempt(*self.command(*words))

    def run(self, *words):
        return run(*self.command(*words))

    def is_healthy(self):
        form, *words = self.config["Healthcheck"]["Test"]
        assert form == "CMD"
        return self.attempt(*words).returncode == 0

    def http_status(self, port, path):
        """Asks at an address that a server on 127.0.0.1 alone would not answer."""
        ask = 'exec 3<>"/dev/tcp/127.0.0.2/$0"; printf "GET $1 HTTP/1.0\\r\\n\\r\\n" >&3; cat <&3'
        head, _, body = run(*self.on_network, "bash", "-ec", ask, port, path).partition("\n\n")
        return int(head.split()[1]), body

    @contextlib.contextmanager
    def serving(self, *arguments):
        """Runs the entry point for the block. SIGTERM must then end it with status 0."""
        command = self.command(*self.config["Entrypoint"], *arguments)
        with (
            tempfile.NamedTemporaryFile("w") as output,
            started(*command, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as process,
        ):
            log = Path(output.name).read_text
            try:
                eventually(lambda: "listening on" in log() or process.poll() is not None, log)
                assert process.poll() is None, log()
                server = Server(process)
                yield server
                server.terminate()
                assert process.wait(60) == 0, log()
            finally:
                # buildah starts a session of its own, which the end of `started` would miss.
                for pid in list(descendants(process.pid)) if process.poll() is None else []:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)


class Server:
    def __init__(self, buildah):
        names = {Path(f"/proc/{pid}/comm").read_text(): pid for pid in descendants(buildah.pid)}
        self.pid = names["lossd\n"]

    @property
    def uid(self):
        return Path(f"/proc/{self.pid}").stat().st_uid

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)
