from .config import SamplingConfig as SamplingConfig
