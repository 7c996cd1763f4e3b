"""Push to a directory, to moto's S3 and to the mock Hub."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import saeml
from leak_detection import find_leaks
from mock_services import HUB_URL, serve_hub, serve_s3
from random_stores import dump_store
from saeml_schema.format.checksums import MAX_SMALL_FILE_BYTES, create_file_entry, is_managed_path
from saeml_schema.format.manifest import read_manifest
from saeml_schema.maintain.push.directory import DirectoryDestination
from saeml_schema.maintain.push.hub import HubDestination
from saeml_schema.maintain.push.s3 import S3Destination
from saeml_schema.read import retry

TESTS_DIRECTORY = Path(__file__).parents[2]
WRITE_METHODS = ("replace_file", "upload_files", "delete_files", "purge_history")


class Killed(BaseException):
    pass


def append_text(store, text):
    store.append([{"text": text, "patient": f"id-{text}"}], [[[1, 0, 2]]], sae="s", layer=0)


def push(store, url, **options):
    return store.push(url, say=lambda _: None, **options)


def read_texts(url):
    return [
        text for (text,) in saeml.open(url).sql("SELECT text FROM sentences ORDER BY 1").fetchall()
    ]


def read_directory(root):
    paths = filter(Path.is_file, root.rglob("*"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def list_manifest_paths(store):
    return {file.path for file in read_manifest(store.path).list_files()}


def assert_mirrors(target, store):
    files = target.read_files()
    assert set(filter(is_managed_path, files)) == list_manifest_paths(store)
    for path in {"manifest.json", "catalog.duckdb", *list_manifest_paths(store)}:
        assert files[path] == (store.path / path).read_bytes(), path


def assert_refused(target, store, message, **options):
    files = target.read_files()
    with pytest.raises(saeml.SaedbError, match=message):
        push(store, target.url, **options)
    assert target.read_files() == files


@contextmanager
def run_before_write(target, index, callback):
    """Call `callback` before the destination's write number `index`. Yield the writes' names."""
    calls = []

    def wrap_method(name, method):
        def write(*arguments, **options):
            calls.append(name)
            if len(calls) == index + 1:
                callback()
            return method(*arguments, **options)

        return write

    with pytest.MonkeyPatch.context() as patch:
        for name in WRITE_METHODS:
            patch.setattr(target.type, name, wrap_method(name, getattr(target.type, name)))
        yield calls


def raise_killed():
    raise Killed


@pytest.fixture(scope="module")
def template_path(tmp_path_factory):
    append_text(store := saeml.create(tmp_path_factory.mktemp("push") / "store"), "first")
    return store.path


@pytest.fixture
def store(template_path, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0)
    return saeml.open(shutil.copytree(template_path, tmp_path / "store"))


@pytest.fixture(scope="module")
def s3_filesystem():
    with serve_s3() as filesystem:
        yield filesystem


@pytest.fixture
def hub():
    with serve_hub() as hub:
        yield hub


@pytest.fixture
def directory_target(tmp_path):
    def write_file(path, data):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)

    return SimpleNamespace(
        url=(root := tmp_path / "mirror"),
        type=DirectoryDestination,
        read_files=lambda: read_directory(root),
        write_file=write_file,
    )


@pytest.fixture
def s3_target(s3_filesystem, tmp_path):
    def read_files():
        s3_filesystem.invalidate_cache()
        keys = s3_filesystem.find(prefix)
        return {key.removeprefix(prefix): s3_filesystem.cat_file(key, start=0) for key in keys}

    prefix = f"lab/{tmp_path.name}/"
    return SimpleNamespace(
        url=f"s3://{prefix}",
        type=S3Destination,
        read_files=read_files,
        write_file=lambda path, data: s3_filesystem.pipe_file(prefix + path, data),
    )


@pytest.fixture
def hub_target(hub):
    return SimpleNamespace(
        url=HUB_URL,
        type=HubDestination,
        read_files=lambda: hub.get_files() if hub.commits else {},
        write_file=lambda path, data: hub.commit_files({path: data}),
    )


@pytest.fixture
def target(request):
    return request.getfixturevalue(f"{request.param}_target")


def parametrize_targets(*quick_names):
    """Run a test on every type of destination: by default, only on `quick_names`."""
    parameters = [
        pytest.param(name, marks=[] if name in quick_names else pytest.mark.exhaustive)
        for name in ("directory", "s3", "hub")
    ]
    return pytest.mark.parametrize("target", parameters, indirect=True)


@parametrize_targets("directory", "s3", "hub")
def test_push_after_append_and_removal_sends_only_new_files(store, target):
    assert push(store, target.url).files_sent == len(old_paths := list_manifest_paths(store))
    append_text(store, "second")
    result, paths = push(store, target.url), list_manifest_paths(store)
    assert (result.files_sent, result.files_deleted) == (
        len(paths - old_paths),
        len(old_paths - paths),
    )
    assert not result.squashed and read_texts(target.url) == ["first", "second"]
    store.remove(where="text = 'first'")
    push(store, target.url)
    assert_mirrors(target, store)
    with run_before_write(target, -1, None) as writes:
        assert push(store, target.url).files_sent == 0
    assert not writes


@pytest.mark.parametrize("path", ["notes.txt", "tokens/mine.parquet", "catalog.duckdb"])
@parametrize_targets("directory", "hub")
def test_push_to_foreign_file_raises_and_changes_nothing(store, target, path):
    target.write_file(path, b"user data")
    assert_refused(target, store, f"has the file {path}, which is not part of this store")


def test_push_to_later_diverged_or_other_store_raises(
    store, directory_target, store_copy, tmp_path
):
    old_copy = saeml.open(shutil.copytree(store.path, tmp_path / "old"))
    append_text(store, "second")
    push(store, directory_target.url)
    for text in ("lower commit", "equal commit", "higher commit"):
        assert_refused(directory_target, old_copy, "not an earlier state of this store")
        append_text(old_copy, text)
    assert_refused(directory_target, store_copy, "not an earlier state of this store")
    directory_target.write_file("notes.txt", b"user data")
    assert_refused(directory_target, store, "has the file notes.txt")


def test_push_after_pull_and_merge_updates_source(store, directory_target, tmp_path):
    push(store, url := directory_target.url)
    append_text(pulled := saeml.pull(url, tmp_path / "pulled"), "colleague's")
    push(pulled, url)
    append_text(store, "mine")
    assert_refused(directory_target, store, "pull it into a new store, merge this store")
    push(saeml.pull(url, tmp_path / "new").merge(store), url)
    assert read_texts(url) == ["colleague's", "first", "mine"]


def test_push_of_partial_pull_to_its_source_raises(store_copy, directory_target, tmp_path):
    push(store_copy, directory_target.url)
    pulled = saeml.pull(directory_target.url, tmp_path / "pulled", layer=1)
    assert_refused(directory_target, pulled, "not an earlier state")


def test_push_to_manual_copy_updates_it(store, directory_target):
    shutil.copytree(store.path, directory_target.url)
    append_text(store, "second")
    push(store, directory_target.url)
    assert_mirrors(directory_target, store)


@pytest.mark.parametrize("version", [1, 2])
def test_push_released_format_is_complete(version, tmp_path):
    store = saeml.open(shutil.copytree(TESTS_DIRECTORY / f"format-{version}", tmp_path / "store"))
    push(store, url := tmp_path / "mirror")
    saeml.open(url).verify()
    assert dump_store(url) == dump_store(store)
    assert push(store, url).files_sent == 0
    append_text(store, "new")
    push(store, url)
    assert read_texts(url) == read_texts(store.path)


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("{store}", {}, "is the store or is inside it"),
        ("{store}/inner", {}, "is the store or is inside it"),
        ("{store}/..", {}, "which is not part of this store"),
        ("", {}, "must be hf://datasets"),
        ("http://127.0.0.1/store", {}, "must be hf://datasets"),
        ("{store}/../mirror", {"public": True}, "only for hf://"),
        ("{store}/../mirror", {"drop_column": "patiente"}, "patiente"),
        ("hf://lab/study", {}, f"Expected {HUB_URL}"),
        (f"{HUB_URL}/inner", {}, f"Expected {HUB_URL}"),
        ("hf://datasets", {}, "Could not open"),
    ],
)
def test_push_invalid_argument_raises_and_writes_nothing(
    store, hub, tmp_path, url, options, message
):
    files = read_directory(tmp_path)
    with pytest.raises(saeml.SaedbError, match=message):
        push(store, url.format(store=store.path), **options)
    assert read_directory(tmp_path) == files and not hub.commits


def test_push_after_removals_counts_sentences_and_accepts_dropped_column(store, tmp_path):
    append_text(store, "second")
    push(store, url := tmp_path / "mirror", drop_column="patient")
    saeml.pull(url, tmp_path / "pulled")
    append_text(store, "third")
    store.remove(where="text = 'first'")
    store.remove(column="patient")
    store.push(url, drop_column="patient", say=(messages := []).append)
    assert messages[0].endswith("Deleting 1 sentence that the store no longer has.")
    with pytest.warns(saeml.SaedbWarning, match="keeps 1 sentence that .* lacks"):
        saeml.pull(url, tmp_path / "pulled")


def test_push_inside_other_mirror_raises(store, tmp_path):
    push(store, url := tmp_path / "mirror", drop_column="patient")
    with pytest.raises(saeml.SaedbError, match="is inside the store"):
        push(store, url / "inner")
    assert not (url / "inner").exists()


def test_push_corrupt_store_raises_and_writes_nothing(store, directory_target):
    path = store.path / read_manifest(store.path).shards[0].files[0].path
    path.write_bytes(bytes(path.stat().st_size))
    assert_refused(directory_target, store, "does not match its hash")


def test_push_drop_column_is_incremental_and_remembered(store, directory_target, monkeypatch):
    push(store, url := directory_target.url, drop_column="Patient")
    old_paths = directory_target.read_files().keys()
    append_text(store, "second")
    assert_refused(directory_target, store, "left out the columns patient")
    messages = []
    store.push(url, drop_column="patient", say=messages.append)
    assert "Columns: sentence, text, language, script, source, line\n" in messages[0]
    files = directory_target.read_files()
    assert {path for path in old_paths if not path.startswith("sections")} <= files.keys()
    assert not any(b"patient" in data for data in files.values())
    with run_before_write(directory_target, -1, None) as writes:
        push(store, url, drop_column="patient")
    assert not writes
    saeml.open(url).verify()
    monkeypatch.chdir(url)
    with duckdb.connect("catalog.duckdb", read_only=True) as catalog:
        assert catalog.sql("FROM sentences").shape == (2, 6)


@parametrize_targets("directory")
def test_push_killed_before_each_write_keeps_a_commit_and_resumes(store, target):
    """Kill the first push, then each later push one write later, changing the store in between."""
    with suppress(Killed), run_before_write(target, 2, raise_killed):
        push(store, target.url)
    with pytest.raises(saeml.SaedbError, match="No store at"):
        saeml.open(target.url)
    assert push(store, target.url).files_sent == 0
    states = [["first"]]
    for index in range(5):
        append_text(store, f"text {index}")
        store.remove(where=f"text <> 'text {index}'")
        with pytest.raises(Killed), run_before_write(target, index, raise_killed):
            push(store, target.url)
        states.append([f"text {index}"] if index > 2 else states[-1])
        assert read_texts(target.url) == states[-1]
    push(store, target.url)
    assert_mirrors(target, store)


def test_remove_after_killed_push_deletes_its_staged_texts(store, directory_target, tmp_path):
    append_text(store, "zqsecret")
    with run_before_write(directory_target, 0, lambda: shutil.copytree(store.path, tmp_path / "a")):
        push(store, directory_target.url, drop_column="patient")
    crashed_store = saeml.open(tmp_path / "a")
    assert find_leaks(crashed_store.path / ".staging", ["zqsecret"])
    crashed_store.remove(where="text = 'zqsecret'")
    assert not find_leaks(crashed_store.path, ["zqsecret"])


def test_push_over_unfinished_push_of_other_copy_raises(store, directory_target, tmp_path):
    push(store, directory_target.url)
    append_text(other := saeml.open(shutil.copytree(store.path, tmp_path / "other")), "other")
    with suppress(Killed), run_before_write(directory_target, 2, raise_killed):
        push(other, directory_target.url)
    assert_refused(directory_target, store, "unfinished push of another store or copy")


@pytest.mark.parametrize("index", range(3))
def test_push_during_local_removal_sends_latest_commit(store, directory_target, index):
    append_text(store, "second")
    with run_before_write(directory_target, index, lambda: store.remove(where="text = 'first'")):
        push(store, directory_target.url)
    if index == 2:  # the removal came after the last check, so the next push applies it
        push(store, directory_target.url)
    assert_mirrors(directory_target, store)


@pytest.mark.parametrize("index", [2, 3])
@pytest.mark.parametrize("name", ["hub", pytest.param("s3", marks=pytest.mark.exhaustive)])
def test_push_overtaken_by_later_push_keeps_later_state(store, request, name, index):
    def push_later_state():
        append_text(store, "third")
        store.compact()
        push(store, target.url)

    push(store, (target := request.getfixturevalue(f"{name}_target")).url)
    append_text(store, "second")
    with run_before_write(target, index, push_later_state):
        push(store, target.url)
    assert_mirrors(target, store)


@parametrize_targets("directory", "hub")
def test_push_concurrent_diverged_copies_accepts_exactly_one(store, target, tmp_path):
    push(store, target.url)
    stores = [store, saeml.open(shutil.copytree(store.path, tmp_path / "other"))]
    for index, copy in enumerate(stores):
        append_text(copy, f"text {index}")
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(push, copy, target.url) for copy in stores]
    (winner,) = [
        copy for copy, future in zip(stores, futures, strict=True) if not future.exception()
    ]
    assert_mirrors(target, winner)


@settings(max_examples=2)
@given(
    st.lists(
        st.tuples(st.sampled_from(["label", "push", "copy"]), st.booleans()),
        min_size=8,
        max_size=12,
    )
)
def test_push_random_histories_accepts_exactly_ancestors(template_path, steps):
    with tempfile.TemporaryDirectory() as directory:
        roots = [shutil.copytree(template_path, Path(directory, name)) for name in "ab"]
        histories, pushed, url = [[], []], [], Path(directory, "mirror")
        for step, (action, index) in enumerate(steps):
            store, history = saeml.open(roots[index]), histories[index]
            if action == "label":
                store.label(0, f"label {step}")
                history.append(step)
            elif action == "copy":
                roots[not index] = shutil.copytree(store.path, Path(directory, str(step)))
                histories[not index] = history.copy()
            elif history[: len(pushed)] == pushed:
                push(store, url)
                pushed = history.copy()
                assert read_manifest(url).checksum == read_manifest(store.path).checksum
            else:
                with pytest.raises(saeml.SaedbError, match="not an earlier state"):
                    push(store, url)


def test_push_to_hub_is_private_unless_public(store, hub, hub_target, run_cli):
    run_cli("push", store.path, HUB_URL)
    assert hub.is_private and f"saedb explore {HUB_URL}".encode() in hub.get_files()["README.md"]
    run_cli("push", store.path, HUB_URL, "--public")
    assert not hub.is_private
    append_text(store, "second")
    assert_refused(hub_target, store, "is public, so nothing was pushed")


def test_push_to_hub_updates_own_card_and_keeps_users(store, hub):
    push(store, HUB_URL)
    append_text(store, "second")
    push(store, HUB_URL)
    card = hub.get_files()["README.md"]
    assert b"2 sentences" in card
    for text, user_card in enumerate([card.replace(b"# A", b"# My"), b"Mine"]):
        hub.commit_files({"README.md": user_card})
        append_text(store, str(text))
        push(store, HUB_URL)
        assert hub.get_files()["README.md"] == user_card


@pytest.mark.parametrize("drop_column", [None, "patient"])
def test_push_to_hub_after_removal_purges_history_even_if_killed(store, hub, drop_column):
    hub.create_repository({"README.md": b"Mine"})
    append_text(store, "second")
    push(store, HUB_URL)
    old_data = (store.path / next(iter(read_manifest(store.path).texts)).file.path).read_bytes()
    if not drop_column:
        store.remove(where="text = 'first'")
    hub.on_request = lambda _, path: 503 if path.endswith("lfs-files/batch") else None
    with pytest.raises(saeml.SaedbError, match="Could not delete LFS files"):
        push(store, HUB_URL, drop_column=drop_column)
    assert old_data in hub.blobs.values()
    hub.on_request = lambda *_: None
    assert push(store, HUB_URL, drop_column=drop_column).squashed
    assert all(
        b"needs_purge" in data for data in {*hub.blobs.values()} - {*hub.get_files().values()}
    )
    assert hub.get_files()["README.md"] == b"Mine" and "second" in read_texts(HUB_URL)
    assert not push(store, HUB_URL, drop_column=drop_column).squashed


def test_push_to_hub_with_tag_keeps_it_readable_and_stays_private_until_purged(store, hub):
    push(store, HUB_URL)
    old_data = (store.path / next(iter(read_manifest(store.path).texts)).file.path).read_bytes()
    hub.tags["v1"] = hub.commits[hub.head]
    with (
        pytest.warns(saeml.SaedbWarning, match="may still hold removed data: refs/tags/v1"),
        pytest.raises(saeml.SaedbError, match="stays private"),
    ):
        push(store, HUB_URL, drop_column="patient", public=True)
    assert hub.is_private and read_texts(f"{HUB_URL}@v1") == ["first"]
    hub.tags.clear()
    push(store, HUB_URL, drop_column="patient", public=True)
    assert not hub.is_private and old_data not in hub.blobs.values()


def test_push_to_hub_at_rate_limit_waits_and_completes(store, hub, hub_target, monkeypatch):
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=(delays := []).append))
    monkeypatch.setattr("saeml_schema.maintain.push.hub.MAX_COMMIT_FILES", 5)
    hub.get_time, hub.quotas["commits"] = lambda: sum(delays), (3, 300)
    push(store, HUB_URL)
    assert delays and delays == [301] * hub.rate_limited_count
    assert_mirrors(hub_target, store)


def test_push_to_hub_that_ignores_files_writes_no_manifest(store, hub):
    hub.ignored_pattern = r"\.parquet$"
    with pytest.raises(saeml.SaedbError, match=r"lacks .*\.parquet after its upload"):
        push(store, HUB_URL)
    assert "manifest.json" not in hub.get_files()


def test_push_to_hub_over_directory_limit_raises(store, hub_target, monkeypatch):
    monkeypatch.setattr(HubDestination, "max_directory_entries", 5)
    assert_refused(hub_target, store, "entries, and .* allows 5")


def test_create_file_entry_large_files_spreads_checksums(tmp_path):
    directories = set()
    for index in range(20):
        (path := tmp_path / "data").write_bytes(bytes(MAX_SMALL_FILE_BYTES + 1 + index))
        file = create_file_entry(tmp_path, path).checksum_file
        assert is_managed_path(file.path)
        directories.add(file.directory)
    assert len(directories) > 15


def test_open_public_bucket_without_credentials_reads(store, s3_target, s3_filesystem, monkeypatch):
    push(store, s3_target.url)
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.raises(saeml.SaedbError, match="access was refused"):
            saeml.open(s3_target.url)
        assert_refused(s3_target, store, "no AWS credentials")
        for key in s3_filesystem.find(s3_target.url):
            s3_filesystem.chmod(key, "public-read")
        assert read_texts(s3_target.url) == ["first"]


@pytest.mark.exhaustive
def test_push_removal_to_versioned_bucket_warns(store, s3_filesystem):
    s3_filesystem.mkdir("versioned")
    s3_filesystem.make_bucket_versioned("versioned")
    push(store, "s3://versioned")
    with pytest.warns(saeml.SaedbWarning, match="noncurrent object versions"):
        push(store, "s3://versioned", drop_column="patient")
