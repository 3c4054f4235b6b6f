"""Real jobs, started by mpiexec. `ranks.py` holds what the ranks do and check."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(MPIEXEC is None, reason="they need mpiexec from the wheel 'mpich'"),
]


def launch(ranks, *arguments, **environment):
    command = [sys.executable, Path(__file__).parents[1] / "support" / "ranks.py", *arguments]
    command = [MPIEXEC, "-n", str(ranks), *command] if ranks else command
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **options) as job:
        try:
            output, errors = job.communicate(timeout=240)
        finally:
            job.terminate()  # mpiexec passes this on to the ranks; it cannot pass on a kill.
    return job.returncode, output, errors


def digests(ranks, device):
    status, output, errors = launch(ranks, "healthy", device)
    assert status == 0, errors
    assert len(output.split()) == ranks
    return set(output.split())


def test_two_ranks_end_with_the_same_bits(device):
    assert len(digests(2, device)) == 1


def test_three_ranks_end_with_the_same_bits():
    assert len(digests(3, "cpu")) == 1


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "ZeroDivisionError"),
        ("exits", "rank 1 reached exit"),
        ("is killed", "signal 9"),
        ("stalls", "did not arrive in 1 s"),
        ("never joins", "wait_for_all_ranks_to_join"),
    ],
)
def test_a_failing_rank_ends_the_job(how, message):
    status, output, errors = launch(2, "failing", how)
    assert status != 0
    assert message in output + errors
    assert "finished" not in output


def test_without_mpiexec_there_is_one_rank():
    assert launch(0, "alone")[:2] == (0, "[1.0, 2.0]\n")


def test_a_launcher_from_another_mpi_is_noticed():
    """Each process would otherwise train alone, as rank 0 of 1."""
    status, _, errors = launch(0, "alone", OMPI_COMM_WORLD_SIZE="4")
    assert status != 0
    assert "started 4 ranks, but MPI sees one" in errors
