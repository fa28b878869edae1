"""The workloads. To add one, write a module with a `WORKLOAD` and list it here."""

from workloads import images, small_samples

WORKLOADS = {module.WORKLOAD.name: module.WORKLOAD for module in (images, small_samples)}
