import json
import os
import random
import subprocess
import sys
import textwrap
from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner

import ctrlkit
from ctrlkit.attributes.gauge import Gauge
from ctrlkit.attributes.registry import installed
from ctrlkit.authoring import check_attribute, new_plugin
from ctrlkit.cli import Commands
from ctrlkit.cli.plugin import plugin
from ctrlkit.core.dial import Dial
from ctrlkit.store.manifest import Manifest, write_manifest

CLI = ("-m", "ctrlkit")
PLUGIN = """
import ctrlkit

class Dial(ctrlkit.BaseAttribute):
    name = "dial"
    bounds = (0, 20)

    def measure(self, text):
        return text.count(",")

{change}

@ctrlkit.hookimpl
def register_attributes(register):
    register(Dial())
"""


def python(*args, site):
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=site, env=environment, capture_output=True, text=True)


def add_plugin(site, change="", package="acme-dials", source=PLUGIN):
    module = package.replace("-", "_")
    (site / f"{module}.py").write_text(source.replace("{change}", textwrap.dedent(change)))
    info = site / f"{module}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[ctrlkit]\n{module} = {module}\n")


def measure(site, name):
    (site / "rows.jsonl").write_text('{"prompt": "Count.", "answer": "One, two, three."}\n')
    return python(*CLI, "measure", "--attribute", name, "--data", "rows.jsonl", site=site)


def run_plugin(*args):
    return CliRunner().invoke(Commands(commands=[plugin]), ["plugin", *map(str, args)])


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder whose plugins this process sees too."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    installed.cache_clear()
    yield tmp_path
    installed.cache_clear()
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


def test_a_new_plugin_installs_and_passes_its_tests(site):
    made = run_plugin("new", "long-words")
    assert (made.exit_code, made.stdout) == (0, "ctrlkit-long-words\n")
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--target", site / "installed")
    done = python("-m", "pip", "install", *options, "./ctrlkit-long-words", site=site)
    assert done.returncode == 0, done.stderr
    done = python("-m", "pytest", site / "ctrlkit-long-words" / "tests", site=site / "installed")
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout
    assert json.loads(measure(site / "installed", "long_words").stdout) == {"long_words": 0}


@pytest.mark.parametrize("name", ["", "2fast", "Caps", "a b", "../up", "é", "a__b", "end_", "x" * 61, "a\n"])
def test_new_refuses_a_bad_name(site, name):
    result = run_plugin("new", name)
    assert result.exit_code == 1 and "can't name a plugin" in result.stderr
    assert not list(site.iterdir())


@pytest.mark.parametrize("name", ["word_count", "ctrlkit-word-count", "dial", "acme_dials", "ctrlkit"])
def test_new_refuses_a_taken_name(site, name):
    add_plugin(site)
    result = run_plugin("new", name)
    assert result.exit_code == 1 and "is taken by" in result.stderr


def test_new_never_overwrites(site):
    (site / "README.md").write_text("mine")
    for output in (site, site / "README.md"):
        result = run_plugin("new", "fresh", "--output", output)
        assert result.exit_code == 1 and "already exists" in result.stderr
    assert [(file.name, file.read_text()) for file in site.iterdir()] == [("README.md", "mine")]


@pytest.mark.parametrize("name", ["none", "class", "json", "top_10"])
def test_awkward_names_give_valid_python(tmp_path, name):
    module = {}
    exec((new_plugin(name, tmp_path) / f"ctrlkit_{name}" / "__init__.py").read_text(), module)
    registered = []
    module["register_attributes"](registered.append)
    assert [attribute.name for attribute in registered] == [name]


# The change to the plugin, the cause to be named, and whether it shows before anything is measured.
BAD_PLUGINS = {
    "import": ("import no_such_module", "No module named 'no_such_module'", True),
    "syntax": ("def broken(:", "SyntaxError", True),
    "exit": ("raise SystemExit('no licence')", "no licence", True),
    "reversed": ("Dial.bounds = (20, 0)", "reversed", True),
    "no measure": ("del Dial.measure", "no `measure`", True),
    "description": ("Dial.description = property(lambda self: 1 / 0)", "ZeroDivisionError", True),
    "settings": ("Dial.settings = {'words': {'a'}}", "not JSON serializable", True),
    "repeat": ("Dial.name = 'character_count'", "repeats the name 'character_count'", True),
    "nan": ("Dial.measure = lambda self, text: float('nan')", "returned nan", False),
    "raises": ("Dial.measure = lambda self, text: {}['oops']", "KeyError: 'oops'", False),
    "batch": ("Dial.measure_batch = lambda self, texts: None", "failed in `measure_batch`", False),
}


@pytest.mark.parametrize("case", BAD_PLUGINS)
def test_a_bad_plugin_is_named_and_stops_nothing_else(site, case):
    change, cause, shows_on_loading = BAD_PLUGINS[case]
    add_plugin(site, change)

    used = measure(site, "dial")
    assert (used.returncode, used.stdout) == (1, "")
    assert "acme-dials" in used.stderr and cause in used.stderr and "Traceback" not in used.stderr

    other = measure(site, "character_count")
    assert (other.returncode, json.loads(other.stdout)) == (0, {"character_count": 16})

    listed = python(*CLI, "attributes", site=site)
    assert listed.returncode == 0 and "word_count" in listed.stdout
    assert (cause in listed.stderr) == shows_on_loading

    checked = run_plugin("check", "acme-dials")
    assert checked.exit_code == 1 and "acme-dials" in checked.stdout and cause in checked.stdout


def test_a_name_that_two_plugins_claim_is_refused(site):
    add_plugin(site)
    add_plugin(site, package="other-dials")
    used = measure(site, "dial")
    assert used.returncode == 1 and "other-dials repeats the name 'dial' from acme-dials" in used.stderr
    assert measure(site, "character_count").returncode == 0


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("@ctrlkit.hookimpl", "", "has no hook"),
        ("def register_attributes", "def register_attribute", "unknown hook"),
        ("register(Dial())", "pass", "registers no attribute"),
        ("register(Dial())", "register(Dial)", "is a class"),
    ],
)
def test_check_explains_a_faulty_hook(site, old, new, cause):
    add_plugin(site, source=PLUGIN.replace(old, new))
    result = run_plugin("check", "acme-dials")
    assert result.exit_code == 1 and cause in result.stdout


def test_a_checkpoint_notices_that_its_plugin_has_changed(site):
    add_plugin(site)
    dial = Dial("dial", (0, 20), (0, 20), 1, 1, gauge=installed().get("dial"))
    (site / "run").mkdir()
    write_manifest(Manifest("base", None, "feedback", False, (dial,), {}, [0], 64, 8, {}), site / "run")
    load = ("-c", "from ctrlkit.store import hub, manifest; manifest.read_manifest(hub.locate('run'))")
    assert python(*load, site=site).returncode == 0

    (site / "acme_dials.py").write_text(PLUGIN.format(change="Dial.measure = lambda self, text: len(text)"))
    assert "'dial' (from acme-dials) now measures differently" in python(*load, site=site).stderr


def test_what_a_plugin_prints_on_loading_stays_out_of_results(site):
    add_plugin(site, "print('Welcome!')")
    assert json.loads(measure(site, "dial").stdout) == {"dial": 2}


@pytest.mark.parametrize("name", ["dial", "acme-dials", "Acme_Dials"])
def test_check_takes_an_attribute_or_a_distribution(site, name):
    add_plugin(site)
    result = run_plugin("check", name)
    assert result.exit_code == 0 and "Attribute 'dial' (from acme-dials) passed." in result.stdout


def test_check_of_an_unknown_name_lists_the_known(site):
    result = run_plugin("check", "nothing")
    assert result.exit_code == 1 and "word_count" in result.stderr


def test_check_finds_values_that_change_between_processes(site):
    add_plugin(site, "Dial.measure = lambda self, text: hash(text) % 20")
    result = run_plugin("check", "dial")
    assert result.exit_code == 1 and "in a new process" in result.stdout


@pytest.mark.parametrize("args", [("-c", "import ctrlkit.authoring"), (*CLI, "--help"), (*CLI, "attributes")])
def test_starting_up_imports_nothing_heavy(tmp_path, args):
    done = python("-X", "importtime", *args, site=tmp_path)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "ctrlkit" in imported
    assert not imported & {"torch", "transformers", "datasets", "numpy", "nltk"}


def commas(**members):
    """The smallest whole attribute, with some members added or replaced."""
    required = {
        "name": "comma_count",
        "bounds": (0, 20),
        "measure": lambda self, text: text.count(","),
        "clamp": lambda self, value: min(max(value, 0), 20),
    }
    return type("Commas", (), required | members)()


def checks(attribute, status):
    """Without `speed`, which depends on the machine."""
    findings = check_attribute(attribute).findings
    return [each.check for each in findings if each.status == status and each.check != "speed"]


def count_in_place(self, text, state):
    state = state or {"end": 0, "commas": 0}
    state.update(commas=state["commas"] + text.count(",", state["end"]), end=len(text))
    return state["commas"], state


def count_onward(self, text, state):
    end, commas = state or (0, 0)
    commas += text.count(",", end)
    return commas, (len(text), commas)


def test_check_passes_every_optional_member_done_right():
    attribute = commas(
        measure_batch=lambda self, texts: [text.count(",") for text in texts],
        measure_incremental=count_onward,
        clamp=lambda self, value: round(min(max(value, 0), 20)),
        grows=True,
        tolerance=1,
        settings={"mark": ","},
        configure=lambda self, mark: self,
        instructions=["Use {value} commas."],
        in_words=lambda self, value: "Use many commas." if value > 5 else "Use few commas.",
        next_line=lambda self, text: "Well,",
    )
    optional = {"measure_batch", "measure_incremental", "grows", "tolerance", "settings", "instructions"}
    assert checks(attribute, "failed") == checks(attribute, "advice") == []
    assert optional | {"in_words", "next_line"} <= set(checks(attribute, "ok"))


@pytest.mark.parametrize(
    ("check", "members"),
    [
        ("required members", {"bounds": (0, float("inf"))}),
        ("finite values", {"measure": lambda self, text: float("inf")}),
        ("finite values", {"measure": lambda self, text: "3"}),
        ("finite values", {"measure": lambda self, text: None}),
        ("empty text", {"measure": lambda self, text: 10 / len(text)}),
        ("unicode text", {"measure": lambda self, text: text.encode("ascii").count(b",")}),
        ("determinism", {"measure": lambda self, text: random.random()}),
        ("determinism", {"calls": count(), "measure": lambda self, text: next(self.calls)}),
        ("clamp", {"clamp": lambda self, value: value}),
        ("clamp", {"clamp": lambda self, value: min(max(value, 0), 10)}),
        ("clamp", {"clamp": lambda self, value: None}),
        ("measure_batch", {"measure_batch": lambda self, texts: sorted(t.count(",") for t in texts)}),
        ("measure_batch", {"measure_batch": lambda self, texts: [0]}),
        ("measure_incremental", {"measure_incremental": count_in_place}),
        ("measure_incremental", {"measure_incremental": lambda self, text, state: (0, None)}),
        ("measure_incremental", {"measure_incremental": lambda self, text, state: text.count(",")}),
        ("grows", {"measure": lambda self, text: len(text) % 20, "grows": True}),
        ("tolerance", {"tolerance": -1}),
        ("tolerance", {"tolerance": lambda self, target: 1 / target}),
        ("settings", {"settings": {"mark": ","}}),
        ("settings", {"settings": {"mark": ","}, "configure": lambda self, mark: None}),
        ("settings", {"settings": {"mark": ","}, "configure": lambda self, mark: commas()}),
        ("finite values", {"uses_prompt": True}),
        ("instructions", {"instructions": ["Use {n} commas."]}),
        ("instructions", {"instructions": ["Use commas."]}),
        ("in_words", {"in_words": lambda self, value: "Use commas."}),
        ("next_line", {"next_line": lambda self, text: "-"}),
    ],
)
def test_check_names_the_one_rule_that_is_broken(check, members):
    assert checks(commas(**members), "failed") == [check]


@pytest.mark.parametrize(
    ("check", "members"),
    [
        ("finite values", {"measure": lambda self, text: 3}),
        ("finite values", {"measure": lambda self, text: 100 + len(text)}),
        ("tolerance", {"tolerance": 15}),
        ("uses prompt", {"measure": lambda self, text, prompt="": text.count(",")}),
    ],
)
def test_check_advises_without_failing(check, members):
    assert (checks(commas(**members), "advice"), checks(commas(**members), "failed")) == ([check], [])


def test_a_prefix_has_no_value_yet_but_a_users_error_is_raised():
    def refuse(self, text):
        raise ctrlkit.CtrlkitError("No such model.")

    assert Gauge(commas(measure=lambda self, text: 1 / len(text))).measure_prefix("", "", None) == (
        None,
        None,
    )
    with pytest.raises(ctrlkit.CtrlkitError, match="'comma_count': No such model"):
        Gauge(commas(measure=refuse)).measure_prefix("A", "", None)


def test_the_examples_in_the_docs_keep_the_contract():
    page = (Path(__file__).parents[1] / "docs" / "plugins.md").read_text()
    blocks = [part.partition("```")[0] for part in page.split("```python\n")[1:]]
    names = {}
    for block in blocks:
        if "class " in block:
            exec(block, names)
    classes = [each for each in names.values() if isinstance(each, type) and hasattr(each, "measure")]
    assert len(classes) >= 3
    assert [checks(each(), "failed") for each in classes] == [[]] * len(classes)
