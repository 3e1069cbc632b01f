SCRIPT = """
import os, milepost
from tests.support.toys import Regression, regression_data

ex = milepost.Experiment("mine", Regression)
ex.add_config(api_key=None, hub={"token": os.environ["HUB"]}, rule="a *** b", trainer={"max_iter": 3})

@ex.automain
def main(api_key, hub, rule):
    assert "*" not in f"{api_key} {hub}" and rule == "a *** b"
    print("got", api_key, hub["token"])
    ex.train(regression_data(40))
"""


def test_a_script_never_gets_stars_for_a_secret(launch, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)

    def output(*words, hub="two", code=0):
        return launch(script, "with", *words, env={"HUB": hub}).expect(code).output

    assert "got first one" in output("name=a", "api_key=first", hub="one")
    for words in (["resume=a"], ["fork=a", "name=b"], ["resume=a", "api_key=***"]):
        assert "the stored config lacks api_key. Give the value again" in output(*words, code=2)
    assert "got None two" in output("resume=a", "api_key=None", "trainer.max_iter=4")
    # Step 2 has no checkpoint, so the script runs twice: once to reach that step.
    assert output("fork=a@2", "name=b", "api_key=second").count("got second two") == 2
