"""Camera-based 3D detection models, with their data sets, training and evaluation.

`__init__.pyi` lists the public names. Each is imported when it is first used, so importing this
package, or asking the command for help, does not load PyTorch.
"""

import lazy_loader

__version__ = "0.6.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
