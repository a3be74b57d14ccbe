from .config import GPTConfig as GPTConfig
from .gpt import GPTModel as GPTModel
from .masks import get_ltor_masks_and_position_ids as get_ltor_masks_and_position_ids
from .roles import Actor as Actor
from .roles import Critic as Critic
from .roles import RewardModel as RewardModel
from .roles import get_base_model as get_base_model
