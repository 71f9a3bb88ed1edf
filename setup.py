"""Packaging that pyproject.toml cannot express: the top-level configs/ ships inside the package."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["dlio_benchmark*"]), "dlio_benchmark.configs.workload"],
    package_dir={"dlio_benchmark.configs.workload": "configs/workload"},
    package_data={"dlio_benchmark.configs.workload": ["*.yaml"], "dlio_benchmark.analysis.report": ["*.html"]},
)
