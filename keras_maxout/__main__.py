"""Runs the `keras-maxout` command as `python -m keras_maxout`."""

import sys

from keras_maxout_cli import run_console_script

sys.exit(run_console_script())
