"""Every benchmark, in the order in which they run and are shown."""

from benchmarks.harness.workload import Study, Workload
from benchmarks.workloads import photos, vectors, wide

BENCHMARKS: dict[str, Workload | Study] = {
    benchmark.name: benchmark
    for benchmark in (
        *photos.WORKLOADS,
        *wide.WORKLOADS,
        *vectors.WORKLOADS,
    )
}
