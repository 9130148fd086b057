"""A real Ray cluster of several nodes, all on loopback and each with a cache of its own.

Run as a program that takes orders on standard input, so that Ray's processes are never the test's own children.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

# With clusters "off", Ray binds to loopback and does not look for this machine's outward address.
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_AUTH_MODE": "disabled",
}


class Cluster:
    def __init__(self, folder, env):
        search_path = os.pathsep.join(filter(None, sys.path))
        env = {**os.environ, **ENVIRONMENT, "PYTHONPATH": search_path, **env}
        command = [sys.executable, "-m", "support.cluster", str(folder)]
        self.process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.address = self._answer()

    def _answer(self):
        return next(line for line in self.process.stdout if line.startswith("done ")).split()[1]

    def _order(self, *words):
        print(json.dumps(words), file=self.process.stdin, flush=True)
        self._answer()

    def add(self, name, cpus=0, gpus=0, **env):
        self._order("add", name, cpus, gpus, env)

    def kill(self, name):
        self._order("kill", name)

    def close(self):
        self.process.communicate(timeout=120)


def main(folder):
    import ray._private.node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage statistics off, this server asks the clouds' metadata addresses where it is.
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    common = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20, "include_log_monitor": False}
    notice_deaths = {
        "health_check_period_ms": 500,
        "health_check_initial_delay_ms": 0,
        "health_check_failure_threshold": 4,
    }
    head = {
        "num_cpus": 0,
        "num_gpus": 0,
        "include_dashboard": False,
        "no_monitor": True,
        "_system_config": notice_deaths,
    }
    cluster, nodes, usual = (
        Cluster(True, enable_token_auth=False, head_node_args={**common, **head}),
        {},
        dict(os.environ),
    )
    print("done", cluster.address, flush=True)
    for order, name, *rest in map(json.loads, sys.stdin):
        if order == "add":
            os.environ.clear()
            os.environ.update({**usual, "NODE": name, "FMHATUNE_CACHE": str(folder / name), **rest[2]})
            nodes[name] = cluster.add_node(num_cpus=rest[0], num_gpus=rest[1], **common)
        else:
            cluster.remove_node(nodes.pop(name), allow_graceful=False)
        print("done", name, flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
