"""`python -m tests.emulated_cuda COMMAND...` runs a command on the emulated device, and fails if it finds a fault."""

import subprocess
import sys

from tests.emulated_cuda import activation, library, reports

if obstacle := library.obstacle() or (len(sys.argv) < 2 and __doc__):
    sys.exit(obstacle)
library.build()
activation.activate()
with reports.fault_log():
    status = subprocess.run(sys.argv[1:]).returncode
    faults = reports.take_faults()
sys.exit(f"The emulated GPU found faults:\n{faults}" if faults else status)
