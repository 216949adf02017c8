"""The fastest layout, context size and savings that fit."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory
from launcher.plan.context import context_sizes
from launcher.plan.estimate.time import Step
from launcher.plan.experts import with_expert_sizes
from launcher.plan.fit import LONG, Fit, Fitter, tilings
from launcher.plan.layout import Layout, candidate_layouts
from launcher.plan.workload import Workload
from launcher.spec.schema import Spec

_WORTH_IT = 0.9  # a layout with more traffic must be predicted this much faster, since predictions err


class _Search:
    def __init__(self, spec: Spec, inventory: Inventory, workload: Workload) -> None:
        self.spec, self.inventory, self.workload = spec, inventory, workload
        self.layouts = candidate_layouts(spec, inventory, workload.precision)
        if fault := workload.lockstep_fault:
            trains = spec.model.train_towers
            self.layouts = [each for each in self.layouts if not each.mesh.calls_towers_in_lockstep(trains)]
            if not self.layouts:
                raise Refusal(f"strategy={spec.strategy} cannot shard this model: {fault}.", "Use strategy=ddp.")
        self.layouts = with_expert_sizes(self.layouts, spec, inventory, workload)
        self.contexts = context_sizes(spec, workload, inventory.world_size)
        self.tilings = tilings(spec, workload)

    def fitter(self, layout: Layout, context: int, tiled: bool) -> Fitter:
        layout = replace(layout, mesh=replace(layout.mesh, context=context))
        return Fitter(self.spec, self.inventory, self.workload, layout, tiled)

    def plain(self, layout: Layout) -> Fit:
        """With no more than checkpointing, unless more was asked for."""
        return self.fitter(layout, self.contexts[-1], self.tilings[0]).fit(may_offload=False)

    def leanest(self, layout: Layout) -> Fit:
        return self.fitter(layout, self.contexts[0], self.tilings[-1]).fit(may_offload=True)

    def holds_state(self, layout: Layout) -> bool:
        return self.fitter(layout, self.contexts[0], False).state_fits()

    def step(self, fit: Fit) -> Step:
        return self.fitter(fit.layout, fit.layout.mesh.context, fit.savings.tiled).step(fit.tokens, fit.savings)

    def fastest(self, fits: Iterable[Fit], margin: float) -> Fit | None:
        best, lowest = None, float("inf")
        for fit in fits:
            if (seconds := self.step(fit).seconds()) < lowest * margin:
                best, lowest = fit, seconds
        return best

    def plain_fits(self, layouts: list[Layout]) -> Iterator[Fit]:
        for _, alike in groupby(layouts, lambda layout: layout.preset):  # they differ in how experts are shared
            fits = [fit for fit in map(self.plain, alike) if fit.fits]
            yield from fits
            if any(not fit.savings.checkpointed for fit in fits):  # the later ones would only add traffic
                return

    def mixes(self, layout: Layout) -> Iterator[Fit]:
        """A smaller context needs at least the savings of a larger one, which spares most of the traces."""
        contexts = self.contexts
        for tiled in self.tilings:
            for context in contexts:
                if not (fit := self.fitter(layout, context, tiled).fit(may_offload=True)).fits:
                    break
                yield fit
                if not fit.savings.offloaded:  # tiles would only add work at this size
                    contexts = [each for each in contexts if each < context]

    def cheapest(self, layouts: list[Layout]) -> Fit | None:
        # The smallest context wins a tie.
        best = (
            self.fastest(sorted(self.mixes(layout), key=lambda fit: fit.layout.mesh.context), 1) for layout in layouts
        )
        return self.fastest(filter(None, best), _WORTH_IT)

    def fitting(self) -> Iterator[Fit]:
        """Weights and optimizer state go to the host last: that slows a step more than anything else."""
        for _, alike in groupby(filter(self.holds_state, self.layouts), lambda layout: layout.offload):
            layouts = list(alike)
            if self.workload.longest <= LONG or not self.workload.sizes_are_tokens:
                yield from filter(None, [self.fastest(self.plain_fits(layouts), _WORTH_IT)])
            if fit := self.cheapest(layouts):
                yield fit

    def nearest_miss(self) -> Fit:
        """The one whose shortfall best explains why nothing fits."""
        layouts = [layout for layout in self.layouts if layout.offload == self.layouts[0].offload]
        holding = list(filter(self.holds_state, layouts))
        for attempt in (self.plain, self.leanest):
            if short_of_ram := next((fit for fit in map(attempt, holding) if fit.fits_devices), None):
                return short_of_ram
        return self.leanest(holding[-1]) if holding else self.plain(layouts[-1])


def best_fit(spec: Spec, inventory: Inventory, workload: Workload) -> Fit:
    """It may not fit."""
    search = _Search(spec, inventory, workload)
    return next(search.fitting(), None) or search.nearest_miss()


def step_of(spec: Spec, inventory: Inventory, fit: Fit) -> Step:
    return _Search(spec, inventory, fit.memory.workload).step(fit)


def least_memory(spec: Spec, inventory: Inventory, fit: Fit) -> int:
    """On each device, with what is left to `auto`, and no weights or optimizer state in host RAM beyond the plan's."""
    search = _Search(spec, inventory, fit.memory.workload)
    alike = [each for each in search.layouts if each.offload == fit.layout.offload]
    # The last shards the most. But a sampler needs a whole copy beside the shards, and none beside whole weights.
    layouts = alike if fit.memory.sampling else alike[-1:]
    is_long = search.workload.longest > LONG or fit.savings.tiled or fit.layout.mesh.context > 1
    context, tiled = (search.contexts[0], search.tilings[-1]) if is_long else (search.contexts[-1], search.tilings[0])
    return min(*(search.fitter(layout, context, tiled).least() for layout in layouts), *fit.needs)


def can_fit(spec: Spec, inventory: Inventory, workload: Workload) -> bool:
    """Quicker than `best_fit`, as it tries only the leanest settings."""
    if spec.memory.micro_batch_tokens == "auto":
        spec = spec.replace({"memory.micro_batch_tokens": 1})
    search = _Search(spec, inventory, workload)
    return any(search.leanest(layout).fits for layout in filter(search.holds_state, search.layouts))
