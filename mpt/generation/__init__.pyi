from .api import generate as generate
from .api import stream as stream
from .config import EngineConfig as EngineConfig
from .config import SamplingConfig as SamplingConfig
from .engine import Engine as Engine
