"""Suggests changes to this pipeline that would remove its bottleneck."""

from __future__ import annotations

from dataclasses import dataclass

from stoker.caching.node import Cache
from stoker.core.errors import ConfigError
from stoker.core.sizes import format_bytes
from stoker.executors.cores import share_of_cores
from stoker.graph.chain import Leaf, Step, refuse_random
from stoker.graph.node import Node
from stoker.image import kernel
from stoker.image.fused import Fused
from stoker.image.map_image import MapImage
from stoker.image.steps import RandomResizedCrop
from stoker.reporting.costs import BATCHING, Cost, Costs
from stoker.reporting.setup import Setup, medium_of, reads_blocks
from stoker.reporting.verdict import MOST_GAIN, Verdict, gain_with_work, gain_without_stalls
from stoker.sources.folder import FolderSource
from stoker.sources.recordings import RecordingsSource
from stoker.streams.nodes import Inlet
from stoker.transforms.recordings import MapRecordings

#: Roughly what it takes to get a cached row into a batch. This alone is assumed rather than measured.
_CACHED_ROW_SECONDS, _CACHED_BYTE_SECONDS = 2e-6, 0.6e-9
#: A smaller gain is not worth a change.
_LEAST_GAIN = 1.15


@dataclass(frozen=True)
class Advice:
    text: str
    #: How many times faster the loop should get, where that can be told.
    gain: float | None = None

    def __str__(self) -> str:
        if self.gain is None or self.gain < _LEAST_GAIN:
            return self.text
        if self.gain >= MOST_GAIN:
            return f"{self.text} Expect {MOST_GAIN:.0f}x the speed or more."
        return f"{self.text} Expect about {self.gain:.2g}x the speed."


def advice_on(verdict: Verdict, costs: Costs, setup: Setup) -> Advice:
    culprit = verdict.culprit
    if verdict.bottleneck == "training":
        return _on_training(costs)
    if setup.options.num_workers == 0:
        spread = gain_with_work(costs, costs.work * costs.loop.waited / costs.loop.seconds / share_of_cores())
        return Advice(
            "With num_workers=0 nothing is done ahead of the loop. Leave it out.",
            max(spread, gain_without_stalls(costs)),
        )
    caches = [node for node in setup.pipeline.nodes if isinstance(node, Cache)]
    if filling := [cache for cache in caches if culprit.node in list(cache.child.walk())]:
        return Advice(
            "This epoch fills the cache, so the next will be faster by itself.",
            _gain_from_cache(filling[-1], costs),
        )
    if isinstance(culprit.node, Cache):
        return _on_cache(culprit, costs)
    if verdict.bottleneck == "storage":
        return _on_storage(culprit, costs, setup)
    if 2 * costs.workers <= (cores := share_of_cores()):
        return Advice(
            f"num_workers={costs.workers} uses few of this process's {cores} cores. Leave it out.",
            gain_with_work(costs, costs.work * costs.workers / cores),
        )
    if culprit.name == "device" and culprit.node is None:
        return Advice(
            f"Sending batches to the device is {_holds(culprit, costs)}, on one thread. Without a GPU, leave "
            "out `device`; with cores to spare, leave out map_image's; and select only the columns in use."
        )
    if culprit.is_users:
        return _on_function(culprit, costs, setup)
    if isinstance(culprit.node, Step) and isinstance(culprit.node.step, MapImage):
        return _on_images(culprit, culprit.node, culprit.node.step, costs)
    if isinstance(culprit.node, Inlet):
        return Advice(
            f"Reading and parsing {culprit.node.describe()} is {_holds(culprit, costs)}. Read fewer columns, "
            "or keep the data in more files or with a quicker compression, such as Zstandard."
        )
    if reads_blocks(culprit.node):
        return _on_blocks(culprit, costs)
    return _on_other_steps(culprit, costs, setup)


def _holds(culprit: Cost, costs: Costs) -> str:
    return f"{culprit.work / max(costs.work + costs.as_work(costs.stall), 1e-9):.0%} of the work"


def _on_training(costs: Costs) -> Advice:
    spare = costs.as_work(costs.loop.seconds) / max(costs.work, 1e-9)
    times = f"about {spare:.2g}x" if spare < MOST_GAIN else f"{MOST_GAIN:.0f}x or more"
    room = f" The loader has room for {times} this speed." if spare >= 1.5 else ""
    return Advice(f"The loader is not your problem: look at the training step.{room}")


def _on_storage(culprit: Cost, costs: Costs, setup: Setup) -> Advice:
    node, remote = culprit.node, medium_of(culprit.node, culprit.name) == "remote"
    source = node.source if isinstance(node, Leaf) else None
    room = ""
    if isinstance(node, Leaf):
        room = f" with room for {format_bytes(len(node) * node.source.bytes_per_row(node.columns))}"
    keep = f"pass the reader a cache_dir{room}, so that later epochs read from this machine"
    if remote and setup.plan and setup.plan.batching.world_size > 1 and not setup.options.fixed_shares:
        keep += " (with fixed_shares=True a machine needs only its ranks' share)"
    gain = gain_without_stalls(costs)

    if isinstance(node, Step) and isinstance(node.step, MapRecordings):
        # Its parts of remote files would take as many requests from a shard.
        return Advice(
            f"{node.step.name} both fetches and decodes. If cores are idle, pass the reader a cache_dir, or "
            "copy the files to this machine. If not, use more cores, or store the files at the size and "
            "rate that you train on."
        )
    if isinstance(node, Leaf) and isinstance(source, RecordingsSource) and source.by_reference:
        if "duration" in node.columns:
            return Advice('"duration" takes a read of every file\'s header. Call .drop("duration").', gain)
        return Advice("Finding the files is the limit. Copy them to a disk of this machine.", gain)
    if isinstance(source, FolderSource) or isinstance(node, Step):
        pack = "`stoker pack SRC DST`" if source else "stoker.pack(dataset, dst)"
        files = "Each row is a file of its own, and"
        if remote:
            return Advice(f"{files} a request. Pack them into shards with {pack}, or {keep}.", gain)
        if culprit.stall < costs.stall / 2 or not costs.stall or gain < _LEAST_GAIN:
            # From the page cache: the cost is that of the system calls, most of which shards save.
            gain = gain_with_work(costs, costs.work - culprit.work / 2)
        return Advice(f"{files} opening them is the limit. Pack them into shards with {pack}.", gain)
    if remote and not culprit.name.startswith("read_lance"):
        return Advice(f"The data arrives too slowly: {keep}.", gain)
    fewer = ", or .select() only the columns that you use" if _has_columns_to_spare(node) else ""
    if remote or medium_of(node, culprit.name) == "mount":
        return Advice(f"The data arrives too slowly. Copy it to a disk of this machine{fewer}.", gain)
    return Advice(f"The disk is the limit. Move the data to a faster one{fewer}.", gain)


def _on_cache(culprit: Cost, costs: Costs) -> Advice:
    smaller = "let it keep smaller rows: images before Normalize, and only the columns that you use."
    if (gain := gain_without_stalls(costs)) >= _LEAST_GAIN and culprit.stall:
        return Advice(
            f"The cache's disk is the limit. Give .cache() a path on a faster one, or {smaller}", gain
        )
    return Advice(f"Reading the cache is {_holds(culprit, costs)}. To go faster still, {smaller}")


def _has_columns_to_spare(node: Node | None) -> bool:
    return isinstance(node, Leaf) and len(node.columns) == len(node.source.schema) > 3


def _is_repeatable(node: Node) -> bool:
    try:
        refuse_random(node, "cache()")
    except ConfigError:
        return False
    return True


def _gain_from_cache(node: Node, costs: Costs) -> float:
    """Estimates the speed-up from a cache after `node`, which saves its work and that of earlier steps."""
    before = list(node.walk())
    saved = sum(cost.work for cost in costs.steps if cost.node in before)
    added = costs.rows * (_CACHED_ROW_SECONDS + costs.row_bytes * _CACHED_BYTE_SECONDS)
    return gain_with_work(costs, costs.work - saved + added)


def _follows_a_cache(node: Node) -> bool:
    return any(isinstance(other, Cache) for other in node.walk())


def _on_images(culprit: Cost, node: Step, step: MapImage, costs: Costs) -> Advice:
    opening = f"Decoding and resizing images is {_holds(culprit, costs)}."
    if kernel.native is None or not kernel.native.JPEG_LIBRARY:
        return Advice(f"{opening} The image kernel was {kernel.describe()}")
    gain = _gain_from_cache(node, costs)
    if _follows_a_cache(node) or not _is_repeatable(node.child) or gain < _LEAST_GAIN:
        return Advice(f"{opening} Only more cores or smaller images will make it faster.")
    if not step.random:
        size = format_bytes(len(node) * costs.row_bytes)
        return Advice(
            f"{opening} Its result is the same in every epoch, so put .cache() after it ({size} on disk).",
            gain,
        )
    first = step.stages[0]
    crop = first.steps[0] if isinstance(first, Fused) and first.steps else None
    if isinstance(crop, RandomResizedCrop):
        # The ratio of 256 to 224, which leaves the crops some room.
        side = round(max(crop.size) * 8 / 7)
        column = "" if step.column == "image" else f", column={step.column!r}"
        how = f"put .map_image(image.Resize({side}){column}).cache() before it"
    else:
        how = "split it before its first random step, as in .map_image(...).cache().map_image(...)"
    return Advice(f"{opening} Decode only once: {how}.", gain)


def _on_function(culprit: Cost, costs: Costs, setup: Setup) -> Advice:
    node, opening = culprit.node, f"{culprit.name} is {_holds(culprit, costs)}."
    assert isinstance(node, Step)
    halved = gain_with_work(costs, costs.work - culprit.work / 2)
    faster = f"Making it twice as fast would give {halved:.2g}x the speed."
    if culprit.is_inner:
        return Advice(
            f"{opening} It runs in Python, an image at a time. {_why_as_written(culprit, node)}Put it after "
            f"the crop or resize, or apply it to whole batches on the training device. {faster} "
            "dataset.explain() tells where each step runs."
        )
    if node is setup.pipeline.root or not _is_repeatable(node):
        return Advice(f"{opening} Its result cannot be cached where it stands. {faster}")
    cache = "if it gives the same result in every epoch, put .cache() after it."
    if culprit.cpu_seconds * costs.crowding < 0.15 * culprit.seconds:
        more = f"It mostly waits, so raise num_workers from {costs.workers}; or, "
    elif setup.options.executor == "threads" and costs.workers > 1:
        more = 'On threads, Python code uses one core, so leave out executor="threads"; or, '
    else:
        more, cache = "", f"{cache[0].upper()}{cache[1:]}"
    return Advice(f"{opening} {more}{cache}", _gain_from_cache(node, costs))


def _why_as_written(culprit: Cost, node: Step) -> str:
    """Returns the reason that `explain()` gives for a step inside a `map_image`, and a space after it."""
    placements = node.step.placements if isinstance(node.step, MapImage) else ()
    named = (each for each in placements if each.reason and culprit.name.startswith(f"{each.name} in "))
    return next((f"{each.reason} " for each in named), "")


def _on_blocks(culprit: Cost, costs: Costs) -> Advice:
    node, opening = culprit.node, f"Decoding the blocks of {culprit.name} is {_holds(culprit, costs)}."
    assert isinstance(node, Leaf)
    fewer = f"all {len(node.columns)} columns are read, so .select() those that you use"
    gain = _gain_from_cache(node, costs)
    if gain >= _LEAST_GAIN:
        select = f" Also, {fewer}." if _has_columns_to_spare(node) else ""
        return Advice(f"{opening}{select} Put .cache() after the reader, to decode them only once.", gain)
    if _has_columns_to_spare(node):
        halved = gain_with_work(costs, costs.work / 2)
        return Advice(f"{opening} Note that {fewer}: half of them would give {halved:.2g}x the speed.")
    return Advice(f"{opening} Only more cores, or files that are less compressed, will make it faster.")


def _on_other_steps(culprit: Cost, costs: Costs, setup: Setup) -> Advice:
    node, opening = culprit.node, f"{culprit.name} is {_holds(culprit, costs)}."
    if culprit.name == BATCHING or not isinstance(node, Step):
        if node is not None or costs.row_bytes * setup.options.batch_size > 1 << 20:
            return Advice("The work is mostly copying rows into batches. Only smaller rows will speed it up.")
        return Advice(
            "The work is mostly cutting batches, which costs as much for a small batch or a narrow column as "
            "for a large one. Raise batch_size, or join columns of numbers with .stack()."
        )
    gain = _gain_from_cache(node, costs)
    if _is_repeatable(node) and node.step.batch != "pads" and gain >= _LEAST_GAIN:
        return Advice(f"{opening} Put .cache() after it.", gain)
    return Advice(f"{opening} Only more cores will make it faster.")
