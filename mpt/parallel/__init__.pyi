from .layers import ColumnParallelLinear as ColumnParallelLinear
from .layers import RowParallelLinear as RowParallelLinear
from .layers import VocabParallelEmbedding as VocabParallelEmbedding
from .layout import Layout as Layout
from .layout import ParallelConfig as ParallelConfig
from .weights import RandomWeights as RandomWeights
from .weights import fill_weights as fill_weights
