"""apex and transformer-engine with their own kernels. `tools/gpu_check.py --only library` runs these."""

import pytest
import torch

from mpt.errors import UsageError
from mpt.interop.fp8 import check_fp8
from mpt.parallel.layout import Layout
from tests.interop import library_checks as checks

pytestmark = pytest.mark.gpu


def test_apex(tmp_path):
    pytest.importorskip("amp_C")
    layout = Layout(torch.device("cuda"))
    checks.assert_apex_matches_torch(layout)
    checks.assert_learns_alike(checks.sft_settings(tmp_path), {"optim.implementation": "apex"}, layout, 0.02)


def test_fp8(tmp_path):
    layout = Layout(torch.device("cuda"))
    try:
        check_fp8(checks.MODEL, layout)
    except UsageError as error:
        pytest.skip(str(error))
    checks.assert_fp8_is_near_bf16(layout)
    checks.assert_learns_alike(checks.sft_settings(tmp_path), {"train.fp8": True}, layout, 0.2)
