"""Finds the peak in the ledger, and says what each block that was alive then is."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise

from gradscope.capture.memory.ledger import NEVER, Block, Ledger, Time
from gradscope.capture.memory.moments import Activity, Moments
from gradscope.capture.memory.storages import Storage
from gradscope.capture.stacks.sites import CallSite
from gradscope.record.memory import KINDS, Allocation, Level, MemoryKind, MemoryProfile, Use, Variable
from gradscope.record.places import Stack

MOST_LEVELS = 400
LEAST_WIDTH = 0.15  # of a level in the picture, relative to the average
_SETTLED_KINDS: tuple[MemoryKind, ...] = ("parameters", "optimizer", "gradients")

Change = tuple[Time, int, Block]


@dataclass(frozen=True)
class Search:
    """The variables that referred to each storage in one moment."""

    moment: int
    start: int  # of the forward pass, backward call or step that it speaks for
    variables: dict[Storage, list[Variable]]


class PeakFinder:
    def __init__(self, moments: Moments, ledger: Ledger, searches: list[Search]) -> None:
        self._activities = moments.activities
        self._iterations = moments.iterations
        self._ledger = ledger
        self._searches = searches

    def profile(self, failed_in: int | None, device: str = "") -> MemoryProfile | None:
        """Of the whole run, or of the moment in which an allocation failed."""
        device = device or self._main_device()
        blocks = [block for block in self._ledger.blocks if block.device == device]
        changes = _changes(blocks)
        if not changes:
            return None
        totals = list(accumulate(size for _, size, _ in changes))
        first = 0
        if failed_in is not None:
            first = max(sum(time[0] < failed_in for time, _, _ in changes) - 1, 0)
        highest = max(range(first, len(totals)), key=totals.__getitem__)
        time = changes[highest][0]
        alive = [block for block in blocks if block.start <= time < block.end]
        moment = max(time[0], failed_in or 0)
        activity = self._activities[moment]
        if failed_in is None:
            activity = self._origin(changes[highest][2])
        variables = self._variables_at(moment)
        return MemoryProfile(
            device=device,
            peak=sum(block.size for block in alive),
            phase=activity.phase,
            iteration=self._iterations[moment],
            stack=activity.site.id if activity.site else 0,
            op=activity.op,
            allocations=[part for block in alive for part in self._describe(block, moment, variables)],
            levels=self._levels(changes if failed_in is None else changes[: highest + 1], self._iterations[time[0]]),
            failed=failed_in is not None,
            from_allocator=2 * sum(block.size for block in alive if block.is_reported) >= totals[highest],
            borrowed=self._borrowed_at(moment) if device == "cpu" else 0,
        )

    def _main_device(self) -> str:
        """The accelerator that was used the most, or else the CPU."""
        used: Counter[str] = Counter()
        for block in self._ledger.blocks:
            if block.device != "cpu":
                used[block.device] += block.size
        return max(used, key=used.__getitem__, default="cpu")

    def _origin(self, block: Block) -> Activity:
        """What made a block. If no operation did, the line is that of the operations around it, or of its first use."""
        activity = self._activities[block.start[0]]
        if block.storages and not block.is_reported:
            return block.storages[0].seen_in
        if activity.site is not None:
            return activity
        site = self._site_around(block.start[0])
        if site is None and block.storages:
            site = block.storages[0].seen_in.site
        return activity._replace(site=site)

    def _site_around(self, moment: int) -> CallSite | None:
        """The site of the operation before a moment, if the one after it is part of the same call of the user's."""
        before = _first_site(self._activities, range(moment, -1, -1))
        after = _first_site(self._activities, range(moment, len(self._activities)))
        if before and after and before.stack.frames == after.stack.frames:
            return before
        return None

    def _kind(self, block: Block) -> MemoryKind:
        kinds = [storage.kind for storage in block.storages]
        for kind in _SETTLED_KINDS:
            if kind in kinds:
                return kind
        if "activations" in kinds or any(storage.is_gradient for storage in block.storages):
            return "activations"
        origin = self._origin(block)
        if self._is_workspace(block) or origin.site is None:
            return "other"
        if "recomputation" in origin.site.stack.within:
            return "activations"
        is_saved = any(storage.keepers for storage in block.storages)
        is_from_model = bool(origin.site.stack.module) or origin.op == "compiled"
        return "activations" if origin.phase == "forward" and (is_saved or is_from_model) else "other"

    def _is_workspace(self, block: Block) -> bool:
        """Whether the operation, node or step that made it also freed it."""
        made_in = self._activities[block.start[0]]
        if block.storages or made_in.site is None or made_in.op == "compiled":
            return False
        return block.end is NEVER or self._activities[block.end[0]] is made_in or made_in.phase == "step"

    def _variables_at(self, moment: int) -> dict[Storage, list[Variable]]:
        start = max((search.start for search in self._searches if search.start <= moment), default=None)
        searches = [search for search in self._searches if search.start == start]
        return min(searches, key=lambda search: abs(search.moment - moment)).variables if searches else {}

    def _describe(self, block: Block, moment: int, variables: dict[Storage, list[Variable]]) -> list[Allocation]:
        """One entry for a block, or one for each tensor of a mapped file and one for the rest of it."""
        by_address: dict[int, list[Storage]] = {}
        for storage in block.storages:
            by_address.setdefault(storage.address, []).append(storage)
        rest = block.size - sum(storages[0].size for storages in by_address.values())
        if len(by_address) <= 1 or rest < 0:
            return [self._allocation(block, moment, variables)]
        parts = [Block(block.device, 0, group[0].size, block.start, storages=group) for group in by_address.values()]
        allocations = [self._allocation(part, moment, variables) for part in parts]
        if rest:
            allocations.append(
                Allocation(rest, "other", allocations[0].stack, phase=allocations[0].phase, use="mapped")
            )
        return allocations

    def _allocation(self, block: Block, moment: int, variables: dict[Storage, list[Variable]]) -> Allocation:
        origin, kind, storages = self._origin(block), self._kind(block), block.storages
        stack = origin.site.stack if origin.site else Stack()
        site = origin.site
        names = [variable for storage in storages for variable in variables.get(storage, ())]
        module = stack.module
        if kind in _SETTLED_KINDS:
            module = next((storage.owner for storage in storages if storage.owner), "")
            if not module and kind == "parameters" and names:
                module = names[0].text.rpartition(".")[0]
        if kind == "gradients":
            site = next((storage.seen_in.site for storage in reversed(storages) if storage.owner), site)
        keepers = [keeper for storage in storages for keeper in storage.keepers]
        keeping = [keeper for keeper in keepers if keeper.released is None or keeper.released >= moment]
        return Allocation(
            size=block.size,
            kind=kind,
            stack=site.id if site else 0,
            op=origin.op,
            phase=origin.phase,
            module=module,
            shape=storages[0].shape if storages else None,
            dtype=str(storages[0].dtype).removeprefix("torch.") if storages else "",
            saved_by=keeping[0].op if keeping else "",
            abandoned=bool(keeping) and not any(keeper.ran for keeper in keepers),
            variables=() if kind in _SETTLED_KINDS else tuple(names),
            use=self._use(block, stack),
        )

    def _use(self, block: Block, stack: Stack) -> Use:
        if self._is_workspace(block):
            return "workspace"
        if "recomputation" in stack.within:
            return "recomputed"
        if any(storage.is_gradient for storage in block.storages):
            return "gradient"
        if any(storage.entered_checkpoint for storage in block.storages):
            return "checkpoint input"
        return ""

    def _levels(self, changes: list[Change], iteration: int) -> list[Level]:
        sizes = dict.fromkeys(KINDS, 0)
        levels = []
        for (moment, _), size, block in changes:
            if self._iterations[moment] > iteration:
                break
            sizes[self._kind(block)] += size
            if self._iterations[moment] == iteration:
                levels.append(Level(self._activities[moment].phase, tuple(sizes.values())))
        if levels and max(levels, key=_total).phase != "setup":
            levels = [level for level in levels if level.phase != "setup"]
        return _resampled(levels)

    def _borrowed_at(self, moment: int) -> int:
        sizes = {}
        for storage in self._ledger.borrowed:
            if storage.seen <= moment and (storage.died is None or storage.died >= moment):
                sizes[storage.address] = storage.size
        return sum(sizes.values())


def _first_site(activities: list[Activity], moments: range) -> CallSite | None:
    return next((site for moment in moments if (site := activities[moment].site)), None)


def _changes(blocks: list[Block]) -> list[Change]:
    changes = [(block.start, block.size, block) for block in blocks]
    changes += [(block.end, -block.size, block) for block in blocks if block.end is not NEVER]
    return sorted(changes, key=lambda change: change[:2])


def _resampled(levels: list[Level]) -> list[Level]:
    """The highest level in each of a fixed number of stretches, in which about as many bytes are allocated and freed.

    By count, an optimizer's many small temporaries would take up most of the picture.
    """
    if not levels:
        return []
    changes = [0, *(abs(after - before) for before, after in pairwise(map(_total, levels)))]
    least = LEAST_WIDTH * sum(changes) / len(changes) + 1
    edges = [0.0, *accumulate(change + least for change in changes)]
    stretches: list[list[Level]] = [[] for _ in range(MOST_LEVELS)]
    for level, (start, end) in zip(levels, pairwise(edges), strict=True):
        first, last = (int(MOST_LEVELS * edge / edges[-1]) for edge in (start, end))
        for stretch in stretches[first : last + 1]:
            stretch.append(level)
    return [max(stretch, key=_total) for stretch in stretches]


def _total(level: Level) -> int:
    return sum(level.sizes)
