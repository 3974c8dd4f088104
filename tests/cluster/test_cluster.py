import shlex
from pathlib import Path

import pytest
from helpers import assert_same_trees, saved, timeless, tiny

import worldmodel
from worldmodel import InputError
from worldmodel.experiment.cluster.slurm import Resources, parse_megabytes, parse_minutes


@pytest.mark.thorough
@pytest.mark.threefry
def test_local_jobs_train_only_the_unfinished_shards(cli):
    config, folder = tiny(num_seeds=4), "a; b $x$"
    Path("environments.py").write_text("MINE = True")
    worldmodel.train(config, f"{folder}/shard-0-of-2", shard=(0, 2), progress=False)
    command = ["submit", saved(config), "--shards", 2, "--cluster", "local", "-o", folder]
    assert cli(*command, "--dry-run")[1].startswith("shard 1: would be submitted\n")
    status, output, error = cli(*command)
    assert (status, output.count(": job")) == (0, 1), error
    assert "every shard is finished" in cli(*command)[1]
    assert_same_trees(timeless(worldmodel.load(folder)), timeless(worldmodel.train(config, progress=False)))
    assert "same --shards" in cli(*command, "--shards", 3)[2]
    assert "seed was 0" in cli(*command, "--seed", 3)[2]


@pytest.mark.parametrize("name", ["<b>x</b>", "=1+1", "$x$", "a; b", "it's `x`"])
def test_users_text_stays_text_in_the_job_script(name, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda program: program)
    logs = Path(name).absolute() / "logs"
    executor = Resources(name, 2, 4, "1:30:00", "1.5", {"comment": name, "exclusive": ""}).executor("slurm", logs)
    script = executor._make_submission_file_text(executor._submitit_command_str, "uid").splitlines()
    options = {word for line in script if line.startswith("#SBATCH") for word in shlex.split(line[8:])}
    expected = {f"--partition={name}", f"--comment={name}", "--gpus-per-node=2", "--cpus-per-task=4", "--time=90"}
    assert expected | {"--mem=1536M", "--requeue", "--exclusive", f"--output={logs}/%j_0_log.out"} <= options
    assert shlex.split(next(line for line in script if line.startswith("srun")))[-1] == str(logs)


@pytest.mark.parametrize(
    "resources", [Resources(partition="a\nrm x"), Resources(slurm={"a b": "c"}), Resources(time="1h")]
)
def test_what_sbatch_cannot_take_is_refused(resources):
    with pytest.raises(InputError, match=r"sbatch can take|--time"):
        resources.executor("slurm", Path("logs"))


def test_times_and_sizes():
    times = {"90": 90, "1:30": 2, "2:00:00": 120, "1-2": 1560, "1-0:30": 1470, "0-0:0:61": 2}
    assert {text: parse_minutes(text) for text in times} == times
    assert [parse_megabytes(text) for text in ("16", "500M", "2 GiB", "1t")] == [16384, 500, 2048, 1024**2]
