"""For tools that call setup.py, such as Beam's --setup_file. The metadata is in pyproject.toml."""

from setuptools import setup

setup()
