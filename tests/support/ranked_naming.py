"""Two runs without a name: one of all ranks, and one of each."""

import milepost

for alone in (False, True):
    with milepost.start(config={"alone": alone}, alone=alone) as run:
        list(run.steps(1))
        print(run.name)
