"""What `import onnxruntime` finds under `tilewright exec`, which puts this folder on PYTHONPATH."""

import importlib
import importlib.util
import os
import sys

# Both branches replace this module in sys.modules, and an import gives whatever it finds there at its end.
if importlib.util.find_spec("tilewright"):
    from tilewright.onnxruntime import install

    install()
else:
    # The program has started the Python of another environment, which keeps its own onnxruntime.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    del sys.modules[__name__]
    importlib.import_module(__name__)
