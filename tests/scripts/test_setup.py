"""setup.sh on pretend machines. The Python that it finds is a stand-in that records pip calls, so nothing downloads."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from miles.agents.program import HARNESSES

ROOT = Path(__file__).parents[2]
TOOLS = "awk bash cat cp cut dirname du flock grep ls mkdir rm sed sha256sum sort tail tee touch"
PYTHON = """
if [[ $1 == -m && $2 == venv ]]; then
    mkdir -p "$3/bin" && touch "$3/pyvenv.cfg" && cp "$0" "$3/bin/python" && cp "$0" "$3/bin/pip"
elif [[ $1 == -m && $2 == pip ]]; then
    echo "$*" >>"$HOME/pip-calls"
    for n in {1..300}; do echo "Collecting package $n"; done
    [[ ! -e $HOME/offline ]]
fi
"""


class Machine:
    def __init__(self, home):
        self.home = home
        self.bin = home / "bin"
        self.checkout = home / "my checkout"
        self.venv = self.checkout / ".venv"
        self.bin.mkdir()
        for tool in TOOLS.split():
            (self.bin / tool).symlink_to(shutil.which(tool))
        for folder in ("scripts", "requirements"):
            shutil.copytree(ROOT / folder, self.checkout / folder)
        shutil.copy(ROOT / "pyproject.toml", self.checkout)
        (self.checkout / "miles/agents").mkdir(parents=True)
        for pin in ROOT.glob("miles/agents/*.version"):
            shutil.copy(pin, self.checkout / "miles/agents")
        self.has("uname", "[[ $1 == -s ]] && echo Linux || echo x86_64")
        self.has("getconf", "echo glibc 2.34")
        self.has("df", free_disk(100))
        self.has("python3.11", PYTHON)

    def has(self, program, script):
        (self.bin / program).write_text(f"#!{shutil.which('bash')}\n{script}\n")
        (self.bin / program).chmod(0o755)

    def setup(self, *arguments, script="setup.sh", **variables):
        return subprocess.run(
            ["bash", self.checkout / "scripts" / script, *arguments],
            env={"PATH": os.fspath(self.bin), "HOME": os.fspath(self.home), **variables},
            cwd=self.home,
            capture_output=True,
            text=True,
        )

    def log(self):
        return (self.venv / "miles-setup" / "install.log").read_text()

    def take_pip_calls(self):
        log = self.home / "pip-calls"
        calls = log.read_text() if log.exists() else ""
        log.unlink(missing_ok=True)
        return calls


def free_disk(gib):
    return f"echo header; echo /dev/disk 0 0 {gib << 20} 0% /"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("program", "script", "cause", "fix"),
    [
        ("uname", "[[ $1 == -s ]] && echo Linux || echo aarch64", "Linux aarch64", "Linux x86_64"),
        ("uname", "[[ $1 == -s ]] && echo Darwin || echo x86_64", "Darwin", "Linux x86_64"),
        ("getconf", "echo glibc 2.31", "glibc 2.31", "Ubuntu 22.04"),
        ("getconf", "echo glibc 2.5", "glibc 2.5", "Ubuntu 22.04"),
        ("getconf", "exit 1", "no glibc", "Ubuntu 22.04"),
        ("nvidia-smi", "echo 535.183.01; echo 535.183.01", "driver is 535.183.01,", "--cpu"),
        ("df", free_disk(3), "3 GiB free", "MILES_VENV"),
        ("python3.11", "exit 1", "could not find or download Python 3.11", "micromamba"),
    ],
)
def test_an_unfit_machine_is_refused_before_anything_is_installed(machine, program, script, cause, fix):
    machine.has(program, script)
    result = machine.setup()
    assert result.returncode == 2
    assert cause in result.stderr and fix in result.stderr
    assert not machine.venv.exists() and not machine.take_pip_calls()


@pytest.mark.parametrize(
    ("nvidia_smi", "arguments", "chosen", "other"),
    [
        (None, [], "cpu", "gpu"),
        ("echo No devices were found; exit 6", [], "cpu", "gpu"),
        ("echo 535.183.01", ["--cpu"], "cpu", "gpu"),
        ("echo 580.65.06", [], "gpu", "cpu"),
        (None, ["--gpu"], "gpu", "cpu"),
    ],
)
def test_the_set_follows_the_hardware_unless_a_flag_forces_it(machine, nvidia_smi, arguments, chosen, other):
    if nvidia_smi:
        machine.has("nvidia-smi", nvidia_smi)
    assert machine.setup(*arguments).returncode == 0
    calls = machine.take_pip_calls()
    assert f"{chosen}.lock" in calls and f"{other}.lock" not in calls


def test_the_full_set_needs_more_disk(machine):
    machine.has("df", free_disk(12))
    assert machine.setup("--gpu").returncode == 2
    assert machine.setup("--cpu").returncode == 0


@pytest.mark.parametrize("changed", ["pyproject.toml", "requirements/cpu.lock", "requirements/cpu.in"])
def test_pip_runs_again_only_when_the_requirements_change(machine, changed):
    machine.setup()
    assert machine.take_pip_calls()
    assert machine.setup().returncode == 0
    assert not machine.take_pip_calls()
    with (machine.checkout / changed).open("a") as file:
        file.write("# changed\n")
    machine.setup()
    assert machine.take_pip_calls()


def test_dev_tools_are_added_once_and_only_on_request(machine):
    machine.setup()
    assert "dev.in" not in machine.take_pip_calls()
    machine.setup("--dev")
    calls = machine.take_pip_calls()
    assert "dev.in" in calls and "cpu.in" not in calls
    assert f"--target {machine.venv}/miles-setup/fla-core fla-core==" in calls
    machine.setup("--dev")
    assert not machine.take_pip_calls()


@pytest.mark.parametrize("harness", HARNESSES.values(), ids=HARNESSES)
def test_a_harness_is_installed_on_request_and_again_when_its_pin_moves(machine, harness):
    flag = f"--{harness.name}"
    result = machine.setup(flag)
    assert result.returncode == 2 and "needs npm" in result.stderr and not machine.venv.exists()
    machine.has("npm", f'echo "npm $*" && cp "$0" "$4/bin/{harness.program}"')
    machine.setup()
    assert "npm" not in machine.log()
    machine.setup(flag)
    assert (
        f"{harness.package}@{harness.version}\n" in machine.log() and (machine.venv / "bin" / harness.program).exists()
    )
    assert machine.setup(flag).returncode == 0 and machine.log().count("npm") == 1
    (machine.checkout / f"miles/agents/{harness.name}.version").write_text("9.9.9\n")
    machine.setup(flag)
    assert "@9.9.9\n" in machine.log()


def test_pips_output_goes_to_a_log_and_only_a_failure_shows_its_end(machine):
    (machine.home / "offline").touch()
    failed = machine.setup()
    assert "package 300" in failed.stderr and "package 200" not in failed.stderr and "install.log" in failed.stderr
    (machine.home / "offline").unlink()
    result = machine.setup()
    assert len((result.stdout + result.stderr).splitlines()) < 10 and machine.log().count("package 300") == 4


def test_python_3_12_serves_where_there_is_no_3_11(machine):
    (machine.bin / "python3.11").rename(machine.bin / "python3.12")
    assert f"with {machine.bin}/python3.12" in machine.setup().stderr


@pytest.mark.parametrize("may_install", [True, False])
def test_the_tests_packages_are_installed_where_that_is_allowed_and_named_otherwise(machine, may_install):
    machine.has("id", "echo 1000")
    machine.has("apt-get", "exit 1")
    machine.has("mktemp", 'echo "$HOME/log"')
    machine.has("dpkg-query", "[[ $3 == bubblewrap && ! -e $HOME/installed ]] || echo installed")
    machine.has("sudo", '[[ $2 == true ]] || echo "${@:6}" >"$HOME/installed"' if may_install else "exit 1")
    result = machine.setup(script="test_packages.sh")
    assert result.returncode == 0
    assert result.stderr.endswith("sudo apt-get install bubblewrap\n") != may_install
    assert not may_install or (machine.home / "installed").read_text() == "bubblewrap\n"


def test_nodes_that_start_together_install_once(machine):
    machine.setup()
    machine.take_pip_calls()
    (machine.venv / "miles-setup" / "packages").unlink()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: machine.setup().returncode, range(4))) == [0] * 4
    assert machine.take_pip_calls().count("--editable") == 1


def test_a_failed_install_is_not_taken_for_a_finished_one(machine):
    (machine.home / "offline").touch()
    assert machine.setup().returncode == 1
    machine.take_pip_calls()
    (machine.home / "offline").unlink()
    assert machine.setup().returncode == 0
    assert "--editable" in machine.take_pip_calls()


def test_an_environment_keeps_its_set(machine):
    machine.has("nvidia-smi", "echo 580.65.06")
    machine.setup("--cpu")
    assert "the cpu set is ready" in machine.setup().stderr
    result = machine.setup("--gpu")
    assert result.returncode == 2 and "holds the cpu set" in result.stderr


def test_miles_venv_is_relative_to_the_caller(machine):
    assert machine.setup(MILES_VENV="envs/miles").returncode == 0
    assert (machine.home / "envs/miles/pyvenv.cfg").exists() and not machine.venv.exists()


def test_a_folder_of_other_files_is_left_alone(machine):
    result = machine.setup(MILES_VENV=os.fspath(machine.checkout))
    assert result.returncode == 2 and "not a virtual environment" in result.stderr
    assert not (machine.checkout / "pyvenv.cfg").exists()


@pytest.mark.parametrize(("tool", "folder"), [("micromamba", "conda"), ("uv", "cpython-3.11.9-linux-x86_64-gnu")])
def test_a_missing_python_is_obtained(machine, tool, folder):
    download = (machine.bin / "python3.11").rename(machine.home / "download")
    target = f"{machine.venv}-python/{folder}/bin"
    machine.has(tool, f'[[ $2 != find ]] && mkdir -p "{target}" && cp "{download}" "{target}/python"')
    result = machine.setup()
    assert result.returncode == 0 and f"with {target}/python" in result.stderr


def test_an_unknown_option_is_refused(machine):
    result = machine.setup("--cuda")
    assert result.returncode == 2 and "--cuda" in result.stderr
