"""A frozen model's own TP x PP x DP grid, on the same ranks as the actor's."""

from collections.abc import Sequence
from dataclasses import replace

from mpt.config.parallel import FrozenLayoutKeys, ParallelConfig
from mpt.errors import UsageError, require
from mpt.models.config import GPTConfig
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout


def own_layout(
    home: Layout, section: str, keys: FrozenLayoutKeys, models: Sequence[GPTConfig], timeout: float
) -> Layout:
    """The layout that the keys of `section` give `models`. It is `home` itself, unless they ask for another.

    All ranks of the job call this. It refuses a layout over which a model does not split.
    """
    has_experts = any(model.moe_specs for model in models)
    require(has_experts or (keys.ep or 1) == 1, f"{section}.ep={keys.ep} splits experts, but that model has none.")
    layout = home
    is_planned = home.device.type == "meta"
    if keys.has_own_layout and not (is_planned and home.placement):
        # Ranks that were set apart must help to make the groups, and do not know the actor's grid.
        usual = ParallelConfig(home.tp.size, home.pp.size, ep=home.ep.size, cp=home.cp.size, timeout=timeout)
        usual, ranks = home.job.broadcast_object((usual, home.tp.size * home.pp.size * home.dp.size))
        config = keys.sizes(section, usual, ranks, has_experts)
        if config and is_planned:
            layout = _planned(home, section, config, ranks)
        elif config:
            layout = home.with_other(section, config, ranks).of(section)
    if not home.placement:
        for model in models:
            _check_split(model, layout, section)
    return layout


def _check_split(model: GPTConfig, layout: Layout, section: str) -> None:
    try:
        model.check_split(layout)
    except UsageError as error:
        if layout.section == section:
            raise
        raise UsageError(f"{error} That is the {section} model, which {section}.tp can give its own layout.") from None


def _planned(home: Layout, section: str, config: ParallelConfig, ranks: int) -> Layout:
    """For a plan, which has no process groups. The last stage is planned with the last, since both hold a head."""
    stage = config.pp - 1 if home.pp.is_last else home.pp.rank * config.pp // home.pp.size
    dp = ranks // (config.tp * config.pp)
    return replace(
        home,
        tp=Axis(config.tp),
        pp=Axis(config.pp, stage),
        dp=replace(home.dp, size=dp),
        virtual_stages=1,
        ep=Axis(config.ep),
        across_ep=replace(home.across_ep, size=dp // config.ep),
        tp_and_ep=Axis(config.tp * config.ep),
        cp=Axis(config.cp),
        section=section,
    )
