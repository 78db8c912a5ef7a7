import collections
from pathlib import Path

import pytest

from tests.fuzz.campaign import KINDS, Campaign, gather_seeds

FINDINGS = sorted(Path(__file__).with_name("findings").iterdir())


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files_run_or_are_refused(kind):
    campaign = Campaign(kind, gather_seeds(kind))
    outcomes = collections.defaultdict(list)
    for number, outcome in campaign.run(range({"profile": 20, "gguf": 16}.get(kind, 100))):
        outcomes[outcome].append(number)
    assert outcomes.keys() - {"repeated"} == {"ran", "refused"}, outcomes


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name)
def test_what_the_fuzzer_once_found(path):
    assert Campaign(path.suffix[1:], []).outcome(path.read_bytes()) in ("ran", "refused")
