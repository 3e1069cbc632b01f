"""Which run the ranks of a SLURM job get if they name none."""

from tests.support.mongod import free_port
from tests.support.ranks import LOOPBACK


def test_a_job_finds_its_runs_whichever_task_has_the_first_rank_or_counts_the_restart(launch):
    def names(*ranks):
        shared = {**LOOPBACK, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
        shared.update(SLURM_JOB_ID=7, TORCHELASTIC_RUN_ID="job", LOCAL_WORLD_SIZE=1)
        script = "tests/support/ranked_naming.py"
        processes = [launch(script, env={**shared, "RANK": rank, **own}) for rank, own in enumerate(ranks)]
        return [[line for line in one.expect().output.split("\n") if line.startswith("ranked")] for one in processes]

    [together, first], [same, second] = names({"SLURM_PROCID": 0}, {"SLURM_PROCID": 1})
    assert together == same
    assert len({together, first, second}) == 3
    restarted = names({"SLURM_PROCID": 1}, {"SLURM_PROCID": 0, "TORCHELASTIC_RESTART_COUNT": 1})
    assert restarted[1] == [together, second]
