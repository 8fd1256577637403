import re
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, environment


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_generates(tiny, tmp_path, source):
    copy, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", copy)  # from the source distribution, which this builds first
        (package,) = copy.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
            run("git", *command.split(), cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package)
    shutil.rmtree(copy)
    (tmp_path / "where.py").write_text(
        f"import dist_engine.attention as a\nassert a.__file__.startswith({str(site)!r})\nBackend = a.TorchBackend"
    )
    flags = ("-tp", 2, "--device", "cpu", "--dtype", "bfloat16", "--attention-backend", "where:Backend")
    done = run(
        site / "bin/dist-engine",
        "generate",
        tiny().path,
        "-p",
        "a",
        *flags,
        cwd=tmp_path,
        env=environment(PYTHONPATH=str(site)),
    )
    assert done.stdout.strip() and (site / "dist_engine/kernels/cpu/kernels.c").exists()


def test_every_documented_install_gives_the_triton_that_has_run_on_a_gpu():
    for name in ("README.md", "docs/clusters.md", "Makefile", "deploy/Dockerfile"):
        installs = re.findall(r"(?<!clients/bin/)pip install(?! --target)[^`\n]*", (ROOT / name).read_text())
        assert installs and all("constraints.txt" in command for command in installs), name
    (pinned,) = re.findall(r"^triton==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    (tested,) = re.findall(r"have run on an H100 under Triton (.*)", (ROOT / "docs/hardware.md").read_text())
    assert pinned in tested
