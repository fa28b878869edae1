import sys

import pytest

from support import ROOT, run


@pytest.mark.heavy
@pytest.mark.parametrize("script", ["with_tensorflow.py", "with_datasets.py"])
def test_values_agree_with_the_library_that_wrote_them(tmp_path, script):
    from conftest import PUBLIC_DATA

    run([sys.executable, ROOT / "tests/scripts" / script, tmp_path, PUBLIC_DATA])
