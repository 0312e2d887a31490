"""Uses one feature of PyTorch's or CuPy's allocator, and prints what it saw as JSON. The first argument names it.

No case knows which allocator it runs on. The results must be equal, but umpool's "held" may be less.
"""

import importlib
import json
import sys

if __name__ == "__main__":
    module, name = sys.argv[1].split(".")
    print(json.dumps(getattr(importlib.import_module(module), name)()))
