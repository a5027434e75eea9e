"""Finds the packages; the metadata is in pyproject.toml.

`src/paddlemap` links to the top-level source directories. Git on Windows checks those links out as text files.
"""

from pathlib import Path

from setuptools import find_packages, setup

LINKED_DIRECTORIES = ("core", "mappers", "tools")

package_directories, packages = {"": "src"}, find_packages("src")
for directory in LINKED_DIRECTORIES:
    if not Path("src/paddlemap", directory).is_dir():
        package = f"paddlemap.{directory}"
        package_directories[package] = directory
        packages += [package, *(f"{package}.{subpackage}" for subpackage in find_packages(directory))]

setup(package_dir=package_directories, packages=packages, package_data={"": ["py.typed", "*.pyi", "*.json", "*.tsv"]})
