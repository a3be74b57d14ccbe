from .api import generate as generate
from .api import stream as stream
from .engine import Engine as Engine
from .engine import EngineConfig as EngineConfig
from .engine import SamplingConfig as SamplingConfig
