"""The `snugfit` command on a simulated GPU: `python -m tests.simulated_gpu turing train ...`."""

import sys

from snugfit.cli.main import main
from tests.simulated_gpu.simulator import ARCHITECTURES, install

if len(sys.argv) < 2 or sys.argv[1] not in ARCHITECTURES:
    sys.exit(f"Usage: python -m tests.simulated_gpu {'|'.join(ARCHITECTURES)} COMMAND ...")
install(sys.argv.pop(1))
main()
