"""A container without an engine: a root folder, namespaces of its own, and its declared volumes."""

import os
import shlex
import subprocess
from contextlib import suppress

import psutil

# As with `init: true`, the command is not process 1, which no signal would end.
_INIT = ["sh", "-c", '"$@"; exit $?', "init"]


class Container:
    def __init__(self, host, service, stand_in, volumes):
        self.host, self.service, self._stand_in = host, service, stand_in
        self.root = host.folder / "root"
        self.process = None
        self.starts = 0
        self.stopped = False
        assert service["init"] and service.get("user") in (None, stand_in.user_name, self._user)
        self._home = f"/home/{stand_in.user_name}"
        self._mounts = [(source, target, True) for target, source in stand_in.programs.items()]
        self._mounts.append(("/etc/hosts", "/etc/hosts", True))  # the host's own
        for volume in service.get("volumes", []):
            source = volumes / volume["source"]  # that of a bind mount is absolute
            if not source.exists():
                self._make(source, own=volume["target"] in stand_in.own_folders)
            self._mounts.append((source, volume["target"], volume.get("read_only", False)))
        self._make_root()

    @property
    def _user(self):
        return self._stand_in.image.user

    def _make(self, folder, own):
        folder.mkdir(parents=True, exist_ok=True)
        if own:
            os.chown(folder, *map(int, self._user.split(":")))

    def _make_root(self):
        for folder in ("/proc", "/sys", "/dev", "/etc"):
            self._make(self.root / folder[1:], own=False)
        for folder in ("/tmp", self._home, *self._stand_in.own_folders):
            self._make(self.root / folder[1:], own=True)
        user = f"{self._stand_in.user_name}:x:{self._user}::{self._home}:/bin/sh\n"
        (self.root / "etc/passwd").write_text(user)
        for source, target, _ in self._mounts:
            point = self.root / target[1:]
            self._make(point if os.path.isdir(source) else point.parent, own=False)
            point.touch()

    def _inside(self, *command):
        root, image, service = self.root, self._stand_in.image, self.service
        shm = f"size={service.get('shm_size', 2**26)}"
        mounts = [
            ["--bind", root, root],  # Java looks for a mount at /
            *(
                ["--bind", "-o", "ro" if read_only else "rw", source, root / target[1:]]
                for source, target, read_only in self._mounts
            ),
            ["-t", "proc", "proc", root / "proc"],
            ["--rbind", "/sys", root / "sys"],
            ["--rbind", "/dev", root / "dev"],
            ["-t", "tmpfs", "-o", shm, "shm", root / "dev/shm"],
        ]
        script = " && ".join(
            [*(shlex.join(["mount", *map(str, each)]) for each in mounts), 'exec "$@"']
        )
        env = {"HOME": self._home} | image.env | service.get("environment", {})
        return self.host.command(
            *("unshare", "--pid", "--ipc", "--fork", "--kill-child", "sh", "-c", script, "-"),
            *("chroot", f"--userspec={self._user}", root),
            *("env", "-i", "-C", service.get("working_dir", image.workdir)),
            *(f"{name}={value}" for name, value in env.items()),
            *command,
        )

    def start(self):
        entrypoint = self.service["entrypoint"] or self._stand_in.image.entrypoint
        command = self._inside(*_INIT, *entrypoint, *(self.service["command"] or []))
        with (self.host.folder / "output").open("a") as file:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        self.starts += 1
        self.stopped = False

    def exec(self, *command):
        return subprocess.run(
            self._inside(*command), stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    def signal(self, number):
        with suppress(psutil.NoSuchProcess):
            for init in psutil.Process(self.process.pid).children():
                for command in init.children()[:1]:
                    command.send_signal(number)

    def passes_health_check(self):
        kind, *words = self.service["healthcheck"]["test"]
        return self.exec(*(words if kind == "CMD" else ["sh", "-c", *words])).returncode == 0

    @property
    def code(self):
        return self.process.poll()

    @property
    def will_restart(self):
        if self.process is None or self.stopped or self.code is None:
            return False
        policy = self.service["restart"].partition(":")[0]
        return {"no": False, "on-failure": self.code != 0, "unless-stopped": True}[policy]

    @property
    def at_rest(self):
        return self.code is not None and not self.will_restart

    @property
    def logs(self):
        return (self.host.folder / "output").read_text()
