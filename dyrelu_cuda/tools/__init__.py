"""Tools that work on whole models and on other people's checkpoints."""

from .checkpoints import import_dyrelu
from .dynamic import make_dynamic
from .fusion import fuse, unfuse
from .replacement import replace_activations
from .report import summary

__all__ = ["fuse", "import_dyrelu", "make_dynamic", "replace_activations", "summary", "unfuse"]
