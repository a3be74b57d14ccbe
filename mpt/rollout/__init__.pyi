from .build import build_rollout as build_rollout
from .config import RolloutConfig as RolloutConfig
from .interface import RolloutBatch as RolloutBatch
from .interface import RolloutEngine as RolloutEngine
from .interface import RolloutRequest as RolloutRequest
from .interface import SamplingConfig as SamplingConfig
