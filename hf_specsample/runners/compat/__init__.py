"""The only place that knows private or version-dependent names in transformers and torch, and models by name."""

# ruff: noqa: F403
from .adapters import *
from .caches import *
from .configs import *
from .experts import *
from .families import *
from .generation import *
from .heads import *
from .modules import *
from .origins import *
from .placement import *
from .serving import *
