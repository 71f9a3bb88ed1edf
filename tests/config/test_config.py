import re
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import settings_of

from dlio_benchmark.cli.compose import compose_workload, expand_sweeps
from dlio_benchmark.config.load import known_keys, load_settings
from dlio_benchmark.config.redact import redact
from dlio_benchmark.config.secrets import redact_arguments
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import REMEDIES

DOCS = Path(__file__).parents[2] / "docs"
CLEAN = """\
model:
  num_layers: 1000
  model_datatype: bf16
checkpoint:
  checkpoint_folder: /mnt/données 2/ckpt
  fsync: true
streaming:
  chunk_size: 4194304
"""


def load_from(folder, content, name="mine"):
    (folder / "workload").mkdir(exist_ok=True)
    (folder / f"workload/{name}.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return settings_of(name, config_dir=str(folder))


@pytest.fixture
def load(tmp_path):
    return partial(load_from, tmp_path)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load_from(tmp_path_factory.mktemp("clean"), CLEAN)


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("true", "yes"),
        CLEAN.replace("true", "'True'").replace("bf16", "BF16"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", '"1000"'),
        CLEAN.replace("1000", "01000"),
        CLEAN.replace("4194304", "4 MiB"),
        CLEAN + "payload:\nrun:\n  scale:\n",
        "workload:\n" + re.sub("(?m)^", "  ", CLEAN),
    ],
)
def test_files_as_people_save_them(load, clean, variant):
    settings, notices = load(variant)
    assert (settings, notices) == clean
    assert (settings.model.num_layers, settings.checkpoint.checkpoint_folder) == (1000, "/mnt/données 2/ckpt")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (BOMB, "10,000 values"),
        ("a: &a [*a]", "10,000 values"),
        ("a: " + "[" * 30 + "]" * 30, "20 levels"),
        ("a: " + "[" * 50000, "20 levels|nesting depth"),
        ("#" * 2**21, "limit of 1 MiB"),
        ("run:\n\tscale: 1", "line 2.*not tabs"),
        ("run: {scale: 1}\nrun: {scale: 2}", "line 2: run is given twice"),
        ("```yaml\nrun: {scale: 1}\n```", "line 1.*code fence"),
        ("- a\n- b", "keys and values"),
        ("", "0 YAML documents"),
        (CLEAN.encode("latin-1"), "line 5 is not UTF-8"),
        ("a: !!python/object/apply:os.getcwd []", "line 1"),
        ("defaults: [mine]", "leads back to itself"),
        ("model: {name: '${nothing}'}", "nothing"),
        ("".join(f"k{n}: '{f'${{.k{n + 1}}}' * 9}'\n" for n in range(9)) + "k9: ''", "limit of 1,000 .* references"),
        ("a: \"${oc.create:'[1]'}\"", "cannot be resolved"),
        ("dataset: resnet", "is a section"),
        ("run.scale: 2", "nest each part"),
        ("model: {num_layers: '1,000'}", "no commas"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files(load, content, words):
    with pytest.raises(InputError, match=words):
        load(content)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("checkpoint.fsnyc", "true", "Did you mean checkpoint.fsync"),
        ("checkpoint.mdoe", "subset", "Did you mean checkpoint.mode"),
        ("checkpont.fsync", "true", "Did you mean checkpoint"),
        ("Checkpoint.fsync", "true", "Did you mean checkpoint"),
        ("checkpoint.scale", 2, "Did you mean run.scale"),
        ("checkpoint.fsync", "maybe", "true or false"),
        ("model.num_layers", 2.5, "whole number"),
        ("model.num_layers", 10**6, "at most 10,000"),
        ("model.num_layers", "true", "a number"),
        ("model.parallelism.zero_stage", 4, "at most 3"),
        ("run.scale", 0, "at least"),
        ("run.scale", "nan", "a number"),
        ("streaming.chunk_size", "4 parsecs", "such as 4096"),
        ("streaming.threads", "1,2", "--multirun"),
        ("storage.storage_type", "tape", "one of local_fs"),
    ],
)
def test_bad_values(key, value, words):
    with pytest.raises(InputError, match=words):
        settings_of("llama3_8b", {key: value})


_ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


@given(_ANY)
@pytest.mark.slow
def test_any_value_of_any_key_is_taken_or_refused_by_name(value):
    for key in known_keys():
        tree = value
        for name in reversed(key.split(".")):
            tree = {name: tree}
        try:
            load_settings(tree)
        except InputError as error:
            assert key in str(error)


def test_unknown_and_idle_keys_warn_but_mlpstorages_do_not():
    _, notices = settings_of("llama3_8b", {"site.owner": "me", "checkpoint.rank_sync": True})
    assert sorted(notice.code for notice in notices) == ["ignored_key", "unknown_key"]
    sent = {
        "storage.storage_options.storage_library": "s3dlio",
        "storage.s3_force_path_style": "true",
        "model.model_size": 7,
    }
    settings, notices = settings_of("llama3_8b", sent)
    assert (notices, settings.model.model_size_bytes) == ([], 7)


def test_the_users_file_beats_the_packaged_one_and_can_build_on_another(load):
    assert load("defaults: [llama3_70b, _self_]\nmodel: {num_layers: 3}", "llama3_8b")[0].model.num_layers == 3
    assert load("defaults: [llama3_70b, _self_]\nmodel: {num_layers: 3}")[0].model.transformer.hidden_size == 8192


@pytest.mark.parametrize("path", ["~/a b/é (1)", "a=b,c", "007", "it's", "x\\y"])
def test_paths_on_the_command_line_are_taken_as_typed(path):
    keys = ("workload.output.folder", "+workload.run.folder", "++workload.dataset.data_folder")
    composed = compose_workload([*(f"{key}={path}" for key in keys), "workload=llama3_8b"], None)
    settings, _ = load_settings(composed.workload)
    assert settings.output.folder == settings.run.folder == settings.dataset.data_folder == path


def test_sweeps_are_bounded():
    assert len(expand_sweeps(["workload=llama3_8b,llama3_1t", "workload.streaming.threads=range(1,4)"])) == 6
    with pytest.raises(InputError, match="1,000"):
        expand_sweeps(["workload=llama3_8b", "workload.streaming.threads=range(1,1000000000)"])


@pytest.mark.parametrize(
    "value",
    [
        "++workload.storage.storage_options.secret_access_key=hunter two",
        "workload.storage.storage_options={secret_access_key:hunter2,a:b}",
        "rw,user=me,password=hunter2,vers=3",
        "https://me:hunter2@host/",
        {"a": [{"AWS_SESSION_TOKEN": "hunter2"}]},
    ],
)
def test_secrets_are_hidden(value):
    shown = str(redact_arguments([value]) if "workload" in value else redact(value))
    assert "hunter" not in shown and "two" not in shown


def test_the_docs_list_every_key_and_warning():
    keys, warnings = (DOCS / "reference/keys.md").read_text(), (DOCS / "troubleshooting.md").read_text()
    leaves = [key for key, member in known_keys().items() if not isinstance(member, type)]
    assert [key for key in leaves if f"`{key}`" not in keys] == []
    assert [code for code in REMEDIES if f"`{code}`" not in warnings] == []


def test_every_link_in_the_docs_leads_somewhere():
    def anchors_of(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in [DOCS.parent / "README.md", *DOCS.rglob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{page.name}: {name}#{anchor}"


def test_a_lone_tilde_is_home_and_an_empty_key_keeps_its_base(load):
    options = load("defaults: [llama3_8b, _self_]\ncheckpoint:\n  checkpoint_folder: ~\n  num_checkpoints_read:\n")[
        0
    ].checkpoint
    assert (options.checkpoint_folder, options.num_checkpoints_read) == ("~", 10)


def test_a_keys_own_name_beats_its_alias_but_not_silently():
    settings, (notice,) = load_settings({"dataset": {"record_length": 5, "record_length_bytes": 6}})
    assert settings.dataset.record_length_bytes == 6 and "dataset.record_length has no effect" in notice.message
