"""The workloads. To add one, write a module with a `WORKLOAD` and list it here."""

from workloads import images, slow_samples, small_samples

_ALL = [images.WORKLOAD, small_samples.WORKLOAD, *slow_samples.WORKLOADS]
WORKLOADS = {workload.name: workload for workload in _ALL}
