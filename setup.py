"""Build memlab from the metadata in settings.ini."""

import shutil
from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
HIDDEN = shutil.ignore_patterns(".*")
settings = ConfigParser()
settings.read(ROOT / "settings.ini", encoding="utf-8")
project = settings["project"]


class BuildWithData(build_py):
    """Copy data, experiments and scores into the wheel. A package_dir mapping would break editable installs."""

    def run(self) -> None:
        super().run()
        scores = {folder: f"_scores/{folder.parent.name}" for folder in ROOT.glob("figures/*/scores")}
        for source, name in {ROOT / "data": "_data", ROOT / "nbs/experiments": "_experiments", **scores}.items():
            shutil.copytree(source, Path(self.build_lib, "memlab", name), dirs_exist_ok=True, ignore=HIDDEN)


def lines(value: str) -> list[str]:
    return value.strip().splitlines()


setup(
    version=project["version"],
    description=project["description"],
    keywords=project["keywords"],
    python_requires=project["python_requires"],
    install_requires=lines(project["requirements"]),
    extras_require={name: lines(value) for name, value in settings["extras"].items()},
    packages=find_packages(include=["memlab*"]),
    package_data={"memlab": ["py.typed"]},
    cmdclass={"build_py": BuildWithData},
)
