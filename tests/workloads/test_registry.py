from dataclasses import replace

import pytest
from support import settings_of

from dlio_benchmark.config.schema import BandwidthSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.workloads.base import workloads_for


def request_for(**workflow):
    settings, _ = settings_of("unet3d_b200", {f"workflow.{key}": value for key, value in workflow.items()})
    return Request(settings, "", "")


def chosen(request):
    return [type(workload).__name__ for workload in workloads_for(request)]


def test_the_workflow_chooses_and_data_is_made_first():
    assert chosen(request_for(generate_data=True, checkpoint=True)) == ["Training"]
    assert chosen(request_for(train=False, generate_data=True, checkpoint=True)) == ["Generation", "Checkpointing"]
    assert chosen(replace(request_for(), probes=[BandwidthSettings()])) == ["Probes"]
    with pytest.raises(InputError, match="nothing to do"):
        chosen(request_for(train=False, checkpoint=False))
