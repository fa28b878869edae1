"""The workloads. To add one, write a module with a `WORKLOAD` and list it here."""

from workloads import (
    augmented,
    cached_images,
    cold_reads,
    detection,
    drop_in,
    duplicates,
    images,
    large_photographs,
    packing,
    remote_images,
    scans,
    slow_samples,
    small_samples,
    storage,
    text,
    unet3d,
    whisper,
)

_ALL = [
    images.WORKLOAD,
    small_samples.WORKLOAD,
    augmented.WORKLOAD,
    *detection.WORKLOADS,
    whisper.WORKLOAD,
    *text.WORKLOADS,
    *slow_samples.WORKLOADS,
    large_photographs.WORKLOAD,
    unet3d.WARM,
    unet3d.COLD,
    *drop_in.WORKLOADS,
    *scans.WORKLOADS,
    cold_reads.WORKLOAD,
    remote_images.WORKLOAD,
    *cached_images.WORKLOADS,
    packing.WORKLOAD,
    duplicates.WORKLOAD,
    *storage.WORKLOADS,
]
WORKLOADS = {workload.name: workload for workload in _ALL}
