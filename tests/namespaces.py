"""Three hosts on a bridge, each a network namespace with its own host name. Nothing leaves the machine."""

import contextlib
import os
import shutil
import subprocess

import pytest

HOSTS = {"alpha": "10.213.0.1", "beta": "10.213.0.2", "gamma": "10.213.0.3"}

# mpirun calls this in place of ssh. NODE_LOCAL names a folder of which each host gets a private copy.
_AGENT = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
case $1 in {cases} *) exit 1 ;; esac
shift
exec ip netns exec {prefix}-$name unshare --uts --mount sh -c "hostname $name
if [ -n '$NODE_LOCAL' ]; then mkdir -p '$NODE_LOCAL.$name' && mount --bind '$NODE_LOCAL.$name' '$NODE_LOCAL'; fi
$*"
"""


class Network:
    def __init__(self, folder):
        self.prefix, self.agent, self._made = f"dlio{os.getpid()}", folder / "agent", []

    def build(self):
        if not (shutil.which("ip") and shutil.which("unshare")):
            pytest.skip("several hosts need ip and unshare")
        if "Open" not in subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout:
            pytest.skip("several hosts are started with Open MPI's options")
        switch = f"{self.prefix}-switch"
        try:
            self._namespace(switch)
            self._ip(f"-n {switch} link add bridge0 type bridge")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.strip()}")
        self._ip(f"-n {switch} address add 10.213.0.254/24 dev bridge0", f"-n {switch} link set bridge0 up")
        for name, address in HOSTS.items():
            self._namespace(host := f"{self.prefix}-{name}")
            self._ip(
                f"-n {switch} link add name to-{name} type veth peer name eth0 netns {host}",
                f"-n {switch} link set to-{name} master bridge0 up",
                f"-n {host} address add {address}/24 dev eth0",
                f"-n {host} link set eth0 up",
            )
        cases = " ".join(f"{address}) name={name} ;;" for name, address in HOSTS.items())
        self.agent.write_text(_AGENT.format(cases=cases, prefix=self.prefix))
        self.agent.chmod(0o755)

    def launcher(self, *flags, **slots):
        hosts = ",".join(f"{HOSTS[name]}:{count}" for name, count in slots.items())
        settings = {
            "OMPI_MCA_btl": "self,tcp",
            "OMPI_MCA_btl_tcp_if_include": "10.213.0.0/24",
            "OMPI_MCA_oob_tcp_if_include": "10.213.0.0/24",
            "PRTE_MCA_if_include": "10.213.0.0/24",
            "OMPI_MCA_plm_rsh_agent": self.agent,
            "PRTE_MCA_plm_ssh_agent": self.agent,
            "OMPI_MCA_plm_rsh_no_tree_spawn": 1,
            "PRTE_MCA_plm_ssh_no_tree_spawn": 1,
            "OMPI_MCA_rtc": "^hwloc",  # the hosts share one /tmp and one address space layout
        }
        environment = ["env", *(f"{name}={value}" for name, value in settings.items())]
        mpirun = ["mpirun", "-n", sum(slots.values()), "--host", hosts, "--bind-to", "none", *flags]
        return ["ip", "netns", "exec", f"{self.prefix}-switch", *environment, *mpirun]

    def on(self, name):
        """What to put before a command, so that it runs on that host."""
        named = ["unshare", "--uts", "sh", "-c", f'hostname {name} && exec "$@"', "sh"]
        return ["ip", "netns", "exec", f"{self.prefix}-{name}", *named]

    @contextlib.contextmanager
    def cut_off(self, name):
        """Its link stays up, so it gets no word of that."""
        self._ip(f"-n {self.prefix}-switch link set to-{name} nomaster")
        try:
            yield
        finally:
            self._ip(f"-n {self.prefix}-switch link set to-{name} master bridge0")

    def remove(self):
        for name in self._made:
            self._ip(f"netns delete {name}")

    def _namespace(self, name):
        self._ip(f"netns add {name}")
        self._made.append(name)
        self._ip(f"-n {name} link set lo up")

    def _ip(self, *commands):
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)
