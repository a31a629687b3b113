"""torchrun, with ranks that are forks of its agent. They share its imports, which are most of a short job.

The first argument lists more modules to import, with commas between them. The others are torchrun's.
"""

import gc
import importlib
import sys

from torch.distributed import run

for module in ("stoker", *filter(None, sys.argv[1].split(","))):
    importlib.import_module(module)
gc.freeze()
run.main(["--start-method=fork", "--run-path", *sys.argv[2:]])
