"""`--out` replaces a regular file's content, and nothing else."""

import os
import stat
from pathlib import Path

import pytest

from fmhatune.catalog.families import family_of
from support.stored import STUDY, add

pytestmark = pytest.mark.usefixtures("script")
COMMANDS = {
    "export": "out.json",
    "report": "out.html",
    "compare results.db results.db": "out.md",
    "build --hd 64 --seq 1k --config {} --jobs 1": "out.bundle",
    "inspect smem-p": "out.svg",
}


@pytest.fixture(autouse=True)
def a_result():
    add(config=family_of("sm90").default(STUDY.problem.spec))


@pytest.mark.parametrize(("command", "name"), COMMANDS.items())
def test_it_writes_through_a_link_and_keeps_the_mode(tune, command, name):
    Path("elsewhere").mkdir()
    (target := Path("elsewhere", "target")).write_text("old")
    target.chmod(0o640)
    Path(name).symlink_to(target)
    assert tune(f"{command} --out {name}").status == 0
    assert (Path(name).is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o640)
    assert target.read_bytes() != b"old"
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize(("command", "name"), [*COMMANDS.items(), ("notebook", "out.ipynb")])
def test_it_never_replaces_a_fifo(tune, command, name):
    os.mkfifo(name)
    Path(f"link-{name}").symlink_to(name)
    for out in (name, f"link-{name}"):
        done = tune(f"{command} --out {out}")
        assert (done.status, done.err.count("\n"), Path(out).is_fifo()) == (2, 1, True)


def test_a_link_may_name_a_new_file_but_not_itself(tune):
    Path("link").symlink_to("new.ipynb")
    Path("loop").symlink_to("loop")
    assert (tune("notebook --out link").status, Path("new.ipynb").is_file()) == (0, True)
    assert (tune("notebook --out loop").status, Path("loop").is_symlink()) == (2, True)
