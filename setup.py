"""Package discovery: `mpt_kernels` lives under `kernels/`, which must not be a package itself."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["mpt", "mpt.*"]) + find_packages("kernels", include=["mpt_kernels*"]),
    package_dir={"mpt": "mpt", "mpt_kernels": "kernels/mpt_kernels"},
    package_data={"": ["py.typed", "*.pyi"], "mpt": ["recipes/*"], "mpt.reporting.report": ["assets/*"]},
)
