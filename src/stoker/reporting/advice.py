"""Suggests changes to this pipeline that would remove its bottleneck."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass, replace

from stoker.caching.node import Cache
from stoker.core.sizes import format_bytes
from stoker.device.encoded import DeviceImage
from stoker.executors.cores import share_of_cores
from stoker.graph.chain import Leaf, Step
from stoker.graph.node import Node
from stoker.image import kernel
from stoker.image.map_image import MapImage
from stoker.reporting import remedies
from stoker.reporting.costs import BATCHING, Costs, StepCost
from stoker.reporting.setup import Setup, medium_of, reads_blocks
from stoker.reporting.verdict import MOST_GAIN, Verdict, gain_with_work, gain_without_stalls, start_up_matters
from stoker.reporting.wording import format_seconds
from stoker.sources.folder import FolderSource
from stoker.sources.recordings import RecordingsSource
from stoker.streams.inputs import DatasetInputs
from stoker.streams.iterables import IterableInputs
from stoker.streams.nodes import InputNode
from stoker.tokens.tokenize import Tokenize
from stoker.transforms.recordings import MapRecordings

#: Roughly what it takes to get a cached row into a batch. This alone is assumed rather than measured.
_CACHED_ROW_SECONDS, _CACHED_BYTE_SECONDS = 2e-6, 0.6e-9
#: A smaller gain is not worth a change.
_LEAST_GAIN = 1.15
#: A function that computes for less than this share of its time is sleeping or fetching.
_MOSTLY_WAITING = 0.15
#: Copying a larger batch takes longer than the calls that cut it.
_LARGE_BATCH_BYTES = 1 << 20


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
    slow_start = _on_start_up(costs, setup) if start_up_matters(costs) else None
    if verdict.bottleneck == "training":
        return _on_training(costs, slow_start)
    advice = _on_loader(verdict, costs, setup)
    return replace(advice, text=f"{slow_start} After that: {advice.text}") if slow_start else advice


def _on_start_up(costs: Costs, setup: Setup) -> str:
    loop, options = costs.loop, setup.options
    opening = f"Start-up is the cost: the first batches took {format_seconds(loop.start_up)}"
    if loop.start_up_reads > loop.start_up / 2:
        has_window = options.shuffle and any(map(reads_blocks, setup.pipeline.nodes))
        fix = " A smaller shuffle_window starts sooner, and mixes less." if has_window else ""
        return f"{opening}, mostly to read their rows.{fix}"
    if setup.pipeline.user_code:
        return (
            f"{opening}, which includes starting workers and your functions' first calls. Load what those "
            "need before the loop, and keep one loader for all epochs."
        )
    return f"{opening}. Keep one loader for all epochs, since it starts each while the last one ends."


def _on_loader(verdict: Verdict, costs: Costs, setup: Setup) -> Advice:
    culprit = verdict.culprit
    if isinstance(culprit.node, InputNode) and isinstance(culprit.node.inputs, IterableInputs):
        return Advice(
            f"The loop waits for {culprit.name}, which runs on one thread. Have it yield rows as they are, "
            "and move its work into a .map(), which runs on all workers."
        )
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
    if setup.options.num_workers and 2 * costs.workers <= (cores := share_of_cores()):
        return Advice(
            f"num_workers={costs.workers} uses few of this process's {cores} cores. Leave it out.",
            gain_with_work(costs, costs.work * costs.workers / cores),
        )
    if culprit.name == "device" and culprit.node is None:
        return _on_device(culprit, costs, setup)
    if culprit.is_users:
        return _on_function(culprit, costs, setup)
    if isinstance(culprit.node, Step) and isinstance(culprit.node.step, MapImage):
        return _on_images(culprit, culprit.node, culprit.node.step, costs, setup)
    if isinstance(culprit.node, InputNode):
        return _on_inputs(culprit, culprit.node, costs, setup)
    if reads_blocks(culprit.node):
        return _on_blocks(culprit, costs, setup)
    return _on_other_steps(culprit, costs, setup)


def _holds(culprit: StepCost, costs: Costs) -> str:
    return f"{culprit.work / max(costs.work + costs.as_work(costs.stall), 1e-9):.0%} of the work"


def _on_training(costs: Costs, slow_start: str | None) -> Advice:
    spare = costs.as_work(costs.loop.seconds) / max(costs.work, 1e-9)
    times = f"about {spare:.2g}x" if spare < MOST_GAIN else f"{MOST_GAIN:.0f}x or more"
    room = f" The loader has room for {times} this speed." if spare >= 1.5 else ""
    if slow_start:
        return Advice(f"{slow_start} After start-up, the loader keeps up with the training step.")
    return Advice(f"The loader is not your problem: look at the training step.{room}")


def _on_device(culprit: StepCost, costs: Costs, setup: Setup) -> Advice:
    opening = f"Sending batches to the device is {_holds(culprit, costs)}, on one thread."
    if any(isinstance(step, DeviceImage) for step in setup.steps):
        return Advice(f"{opening} It decodes too: with cores to spare, leave out map_image's `device`.")
    return Advice(f"{opening} Without a GPU, leave out `device`. With one, send fewer or smaller columns.")


def _on_inputs(culprit: StepCost, node: InputNode, costs: Costs, setup: Setup) -> Advice:
    opening = f"Reading {node.describe()} is {_holds(culprit, costs)}."
    if isinstance(node.inputs, DatasetInputs):
        return Advice(f"{opening} To see why, ask for the report on the dataset, without .stream().")
    if remedies.has_columns_to_spare(node, setup):
        return Advice(f"{opening} All {len(node.columns)} columns are read: .select() those that you use.")
    return Advice(
        f"{opening} One thread decompresses each file, so it takes more files, a quicker compression or more "
        "cores to make it faster."
    )


def _on_storage(culprit: StepCost, costs: Costs, setup: Setup) -> Advice:
    node, remote = culprit.node, medium_of(culprit.node, culprit.name) == "remote"
    source = node.source if isinstance(node, Leaf) else None
    room = ""
    if isinstance(node, Leaf):
        room = f" with room for {format_bytes(len(node) * node.source.bytes_per_row(node.columns))}"
    reader = "load_files" if isinstance(node, Step) else "the reader"
    keep = f"see that {reader} has a cache_dir{room}, so that later epochs read from this machine"
    options, plan = setup.options, setup.plan
    may_fix_shares = options.shuffle and not any(map(options.uses, ("fixed_shares", "weights")))
    if remote and plan and plan.batching.world_size > 1 and may_fix_shares:
        keep += " (with fixed_shares=True a machine needs only its ranks' share)"
    gain = gain_without_stalls(costs)

    if isinstance(node, Step) and isinstance(node.step, MapRecordings):
        # Its parts of remote files would take as many requests from a shard.
        return Advice(
            f"{node.step.name} both fetches and decodes. If cores are idle, copy the files to a disk of "
            "this machine. If not, use more cores, or store the files at the size and rate that you "
            "train on."
        )
    if isinstance(node, Leaf) and isinstance(source, RecordingsSource) and source.by_reference:
        if "duration" in node.columns:
            return Advice('"duration" takes a read of every file\'s header. Call .drop("duration").', gain)
        return Advice("Finding the files is the limit. Copy them to a disk of this machine.", gain)
    if isinstance(source, FolderSource) or isinstance(node, Step):
        pack = "`stoker pack SRC DST`" if source else "stoker.pack(dataset, dst)"
        pack += ", after opening the data with stoker.read()" if setup.is_stream else ""
        files = "Each row is a file of its own, and"
        if remote:
            return Advice(f"{files} a request. Pack them into shards with {pack}, or {keep}.", gain)
        if culprit.stall < costs.stall / 2 or not costs.stall or gain < _LEAST_GAIN:
            # From the page cache: the cost is that of the system calls, most of which shards save.
            gain = gain_with_work(costs, costs.work - culprit.work / 2)
        return Advice(f"{files} opening them is the limit. Pack them into shards with {pack}.", gain)
    if remote and not culprit.name.startswith("read_lance"):
        return Advice(f"The data arrives too slowly: {keep}.", gain)
    fewer = (
        ", or .select() only the columns that you use" if remedies.has_columns_to_spare(node, setup) else ""
    )
    if remote or medium_of(node, culprit.name) == "mount":
        return Advice(f"The data arrives too slowly. Copy it to a disk of this machine{fewer}.", gain)
    return Advice(f"The disk is the limit. Move the data to a faster one{fewer}.", gain)


def _on_cache(culprit: StepCost, costs: Costs) -> Advice:
    assert culprit.node is not None
    images = "images before Normalize, and " if remedies.caches_floats_of_images(culprit.node) else ""
    smaller = f"let it keep smaller rows: {images}only the columns that you use."
    if (gain := gain_without_stalls(costs)) >= _LEAST_GAIN and culprit.stall:
        return Advice(
            f"The cache's disk is the limit. Give .cache() a path on a faster one, or {smaller}", gain
        )
    return Advice(f"Reading the cache is {_holds(culprit, costs)}. To go faster still, {smaller}")


def _gain_from_cache(node: Node, costs: Costs) -> float:
    """Estimates the speed-up from a cache after `node`, which saves its work and that of earlier steps."""
    before = list(node.walk())
    saved = sum(cost.work for cost in costs.steps if cost.node in before)
    added = costs.rows * (_CACHED_ROW_SECONDS + costs.row_bytes * _CACHED_BYTE_SECONDS)
    return gain_with_work(costs, costs.work - saved + added)


def _follows_a_cache(node: Node) -> bool:
    return any(isinstance(other, Cache) for other in node.walk())


def _on_images(culprit: StepCost, node: Step, step: MapImage, costs: Costs, setup: Setup) -> Advice:
    opening = f"Decoding and resizing images is {_holds(culprit, costs)}."
    if kernel.native is None or not kernel.native.JPEG_LIBRARY:
        return Advice(f"{opening} The image kernel was {kernel.describe()}")
    gain = _gain_from_cache(node, costs)
    if not _follows_a_cache(node) and gain >= _LEAST_GAIN:
        if remedies.can_be_cached(node, setup):
            size = format_bytes(len(node) * costs.row_bytes)
            same = "Its result is the same in every epoch, so"
            same = "If its functions give the same result in every epoch," if step.user_code else same
            return Advice(f"{opening} {same} put .cache() after it ({size} on disk).", gain)
        if remedies.can_be_cached(node.child, setup) and (how := remedies.how_to_decode_once(step)):
            return Advice(f"{opening} Decode only once: {how}.", gain)
    return Advice(f"{opening} Only more cores or smaller images will make it faster.")


def _on_function(culprit: StepCost, costs: Costs, setup: Setup) -> Advice:
    node, opening = culprit.node, f"{culprit.name} is {_holds(culprit, costs)}."
    assert isinstance(node, Step)
    halved = gain_with_work(costs, costs.work - culprit.work / 2)
    faster = f"Making it twice as fast would give {halved:.2g}x the speed."
    if culprit.is_inner:
        return Advice(f"{opening} {_on_python_image_step(culprit, node)} {faster}")
    fixes = []
    if culprit.cpu_seconds * costs.crowding < _MOSTLY_WAITING * culprit.seconds:
        fixes.append(f"it mostly waits, so raise num_workers from {costs.workers}")
    elif setup.options.executor == "threads" and costs.workers > 1:
        fixes.append('on threads, Python code uses one core, so leave out executor="threads"')
    if may_cache := remedies.can_be_cached(node, setup):
        fixes.append("if it gives the same result in every epoch, put .cache() after it")
    text = "; or, ".join(fixes) or "its result cannot be cached where it stands"
    text = f"{opening} {text[0].upper()}{text[1:]}."
    return Advice(text, _gain_from_cache(node, costs)) if may_cache else Advice(f"{text} {faster}")


def _on_python_image_step(culprit: StepCost, node: Step) -> str:
    assert isinstance(node.step, MapImage)
    name = culprit.name.rpartition(" in ")[0]
    reasons = [each.reason for each in node.step.placements if each.reason and each.name == name]
    sentences = ["It runs in Python, an image at a time.", *reasons[:1]]
    if resize := remedies.later_resize(node.step, name):
        sentences.append(f"If it leaves the pixels in their places, put it after {resize}.")
    return " ".join([*sentences, "dataset.explain() tells where each step runs."])


def _on_blocks(culprit: StepCost, costs: Costs, setup: Setup) -> Advice:
    node, opening = culprit.node, f"Decoding the blocks of {culprit.name} is {_holds(culprit, costs)}."
    assert isinstance(node, Leaf)
    fewer = f"all {len(node.columns)} columns are read, so .select() those that you use"
    gain, may_select = _gain_from_cache(node, costs), remedies.has_columns_to_spare(node, setup)
    if gain >= _LEAST_GAIN:
        select = f" Also, {fewer}." if may_select else ""
        return Advice(f"{opening}{select} Put .cache() after it, to decode them only once.", gain)
    if may_select:
        halved = gain_with_work(costs, costs.work / 2)
        return Advice(f"{opening} Note that {fewer}: half of them would give {halved:.2g}x the speed.")
    return Advice(f"{opening} Only more cores, or files that are less compressed, will make it faster.")


def _on_other_steps(culprit: StepCost, costs: Costs, setup: Setup) -> Advice:
    node, opening = culprit.node, f"{culprit.name} is {_holds(culprit, costs)}."
    if culprit.name == BATCHING or not isinstance(node, Step):
        if node is not None or costs.row_bytes * setup.options.batch_size > _LARGE_BATCH_BYTES:
            return Advice("The work is mostly copying rows into batches. Only smaller rows will speed it up.")
        larger = "max_tokens and batch_size" if setup.options.max_tokens else "batch_size"
        stack = ", or join columns of numbers with .stack()" if remedies.has_columns_to_stack(setup) else ""
        return Advice(
            "The work is mostly cutting batches, which costs as much for a small batch or a narrow column as "
            f"for a large one. Raise {larger}{stack}."
        )
    if isinstance(node.step, Tokenize) and importlib.util.find_spec("gigatoken") is None:
        return Advice(f'{opening} Most tokenizers run much faster after: pip install "stoker[tokens]"')
    gain = _gain_from_cache(node, costs)
    if gain >= _LEAST_GAIN and remedies.can_be_cached(node, setup):
        return Advice(f"{opening} Put .cache() after it.", gain)
    return Advice(f"{opening} Only more cores will make it faster.")
