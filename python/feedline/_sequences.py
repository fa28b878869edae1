"""The options of `Dataset.pack_sequences`."""

import json

from feedline import _checks


def packing_options(
    method: str, field: str, shift_labels: bool | None, pad_id: int | None, skip_bad: bool
) -> str:
    """The options as the engine takes them."""
    options = {
        "method": _checks.choice("method", method, ("concat", "best_fit")),
        "field": _checks.string("field", field),
        "shift_labels": shift_labels is None or _checks.flag("shift_labels", shift_labels),
        "pad_id": _checks.whole_number("pad_id", pad_id or 0, bits=32),
        "skip_bad": _checks.flag("skip_bad", skip_bad),
    }
    return json.dumps(options)
