from .advantages import AdvantageInput as AdvantageInput
from .advantages import gae as gae
from .losses import LossInput as LossInput
from .losses import kl_estimate as kl_estimate
from .losses import ppo_loss as ppo_loss
from .losses import token_level as token_level
