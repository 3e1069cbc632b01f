"""Several real processes that form one torch.distributed world on loopback."""

import sys

from tests.support.mongod import free_port

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


class World:
    def __init__(self, launch, size, script, arguments):
        shared = {**LOOPBACK, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.ranks = [launch(script, *arguments, env={**shared, "RANK": n, "LOCAL_RANK": n}) for n in range(size)]

    @property
    def output(self):
        return "\n".join(rank.output for rank in self.ranks)

    def expect(self, *codes):
        """One exit code for all ranks, or one for each."""
        wanted = list(codes) if len(codes) > 1 else list(codes or [0]) * len(self.ranks)
        assert [rank.wait(90).code for rank in self.ranks] == wanted, self.output
        return self
