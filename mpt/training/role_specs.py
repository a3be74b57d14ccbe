"""Which roles a job has, and where each lives. The trainers and the planner both ask here."""

from collections.abc import Sequence

from mpt.algorithms.losses import LOSSES
from mpt.config.distill import DistillConfig
from mpt.config.reward import RewardConfig
from mpt.config.rl import PPOConfig, RLConfig
from mpt.config.run import RunConfig
from mpt.config.supervised import DPOConfig, RewardModelConfig
from mpt.errors import require
from mpt.parallel.layout import PLACEMENTS, Layout
from mpt.training.loader import ModelLoader
from mpt.training.own_layout import own_layout
from mpt.training.roles import ActorRole, CriticRole, FrozenRewardRole, ReferenceRole, RewardRole, RoleSpec, TeacherRole


def role_specs(config: RunConfig, loader: ModelLoader) -> list[RoleSpec]:
    """All roles of the job, in the order of loading. This reads no weights, so mistakes show before any load."""
    specs = [RoleSpec(RewardRole if isinstance(config, RewardModelConfig) else ActorRole, loader.origin)]
    if isinstance(config, RLConfig) and config.reward.model:
        # It goes first, so that a wrong head or label shows before the policy's weights load.
        placement = PLACEMENTS["rollout"] if config.rollout.ranks else 0
        specs.insert(0, RoleSpec(FrozenRewardRole, loader.origin, placement, _reward_layout(config.reward, loader)))

    # DPO's metrics need its reference, but an evaluation by sampling reads neither a reference nor a critic.
    if isinstance(config, DPOConfig) or (isinstance(config, RLConfig) and loader.trains and needs_reference(config)):
        origin = loader.companion("reference.path", config.reference.path, is_loaded=False)
        layout = own_layout(loader.layout, "reference", config.reference, [origin.config], config.parallel.timeout)
        specs.append(RoleSpec(ReferenceRole, origin, layout=layout))
    if isinstance(config, DistillConfig):
        specs += _teacher_specs(config, loader)
    if isinstance(config, PPOConfig) and loader.trains and not config.critic.on_actor:
        placement = 1 if config.critic.ranks else 0
        origin = loader.companion("critic.path", config.critic.path, is_loaded=placement == loader.layout.placement)
        specs.append(RoleSpec(CriticRole, origin, placement))
    require(
        loader.layout.ep.size == 1 or _has_experts(loader, specs),
        f"parallel.ep={loader.layout.ep.size} splits experts, but no model on those ranks has any. Remove it.",
    )
    return specs


def _teacher_specs(config: DistillConfig, loader: ModelLoader) -> list[RoleSpec]:
    origins = [loader.teacher(key, path) for path, key in config.teacher.keys_by_path().items()]
    require(origins, "Set teacher.path to a hub id or a folder.")
    models = [origin.config for origin in origins]
    layout = own_layout(loader.layout, "teacher", config.teacher, models, config.parallel.timeout)
    return [RoleSpec(TeacherRole, origin, layout=layout) for origin in origins]


def _reward_layout(config: RewardConfig, loader: ModelLoader) -> Layout | None:
    origin = loader.reward_origin
    if not config.has_own_layout:
        return None
    require(origin, f"mpt cannot split {config.model}, so each rank holds all of it. Remove reward.tp, pp, ep and cp.")
    assert origin
    return own_layout(loader.layout, "reward", config, [origin.config], loader.config.parallel.timeout)


def _has_experts(loader: ModelLoader, specs: Sequence[RoleSpec]) -> bool:
    """Whether a model on the main ranks is a mixture of experts."""
    origins = [spec.origin for spec in specs if spec.placement == 0]
    if loader.reward_origin:
        origins.append(loader.reward_origin)
    return any(origin.config.moe_specs for origin in origins)


def needs_reference(config: RLConfig) -> bool:
    """A user's own loss may read the reference's log-probs, even without a KL term."""
    return config.algorithm.kl_coef > 0 or config.algorithm.loss not in LOSSES
