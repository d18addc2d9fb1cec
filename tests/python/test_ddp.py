from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ROOT, run_python

pytestmark = pytest.mark.once


def test_two_ranks_get_the_weights_of_plain_ddp(server, client, tmp_path):
    def run_rank(rank):
        script = ROOT / "tests/python/ddp_rank.py"
        return run_python(script, server.address, tmp_path / "meeting", rank)

    with ThreadPoolExecutor() as threads:
        assert all("the same" in printed for printed in threads.map(run_rank, range(2)))
