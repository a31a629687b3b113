"""Every benchmark, in the order in which they run and are shown."""

from benchmarks.harness.workload import Study, Workload
from benchmarks.studies import gil, hand_written, plan, shards, shuffle, size, small_files, start, training
from benchmarks.workloads import (
    arrays,
    corpus,
    detection,
    functions,
    media,
    photos,
    recipes,
    storage,
    tokens,
    vectors,
    wide,
)

BENCHMARKS: dict[str, Workload | Study] = {
    benchmark.name: benchmark
    for benchmark in (
        *recipes.WORKLOADS,
        *detection.WORKLOADS,
        *photos.WORKLOADS,
        *media.WORKLOADS,
        *storage.WORKLOADS,
        *wide.WORKLOADS,
        *vectors.WORKLOADS,
        *arrays.WORKLOADS,
        *functions.WORKLOADS,
        *tokens.WORKLOADS,
        *corpus.WORKLOADS,
        small_files.STUDY,
        shards.STUDY,
        start.STUDY,
        training.STUDY,
        gil.STUDY,
        plan.STUDY,
        shuffle.STUDY,
        *size.STUDIES,
        *hand_written.STUDIES,
    )
}
