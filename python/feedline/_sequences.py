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
        "shift_labels": _checks.optional(_checks.flag, "shift_labels", shift_labels),
        "pad_id": None if pad_id is None else _checks.whole_number("pad_id", pad_id, bits=32),
        "skip_bad": _checks.flag("skip_bad", skip_bad),
    }
    return json.dumps(options)
