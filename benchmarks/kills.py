"""Crash test: sends SIGKILL to real commands, and checks that no data is lost or duplicated.

Half of the kills follow a random delay. A commit is a small fraction of the run time, so the other
half precede a random *step*: a rename or deletion in the store. Few steps follow the last commit,
so half of the step kills are drawn from the post-commit steps only.

After each kill the store must verify, and a single-commit command must be applied fully or not at
all. Rerunning the command must then give the same store as an uninterrupted run.

A push goes to a directory, to moto's S3 or to the mock Hub, on 127.0.0.1, and its steps are renames
and deletions in the mirror, or requests. A concurrent reader of the mirror must always see the old
or the new commit. The store that a killed removal or replacement leaves is pushed too.
"""

import argparse
import mmap
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from threading import Event
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import saeml
from mock_services import HUB_URL, serve_hub, serve_s3
from saeml.cli import main
from saeml_schema.format import csr_block, manifest_tree
from saeml_schema.format.checksums import is_managed_path
from saeml_schema.format.manifest import read_manifest
from saeml_schema.write import summary_builder, tiered_compaction
from saeml_schema.write.commit import iter_store_files
from tiny_models import SENTENCES, TinyModelFactory

FORMAT_1_STORE = Path(__file__).parents[1] / "tests" / "format-1"
_STEP_PATTERN = re.compile(r"/(store|mirror)/")


class Case(NamedTuple):
    initial_store: Path | None
    command: list
    is_atomic: bool = True


class Mirror(NamedTuple):
    url: str
    clear: Callable
    list_files: Callable


class PushCase(NamedTuple):
    old_store: Path | None  # what the mirror holds before the push
    new_store: Path
    mirror: Mirror


def read_commit(url):
    """Return a checksum of the store at `url`, or None if it has no manifest yet.

    It is one query, because a reader moves to the latest commit between queries.
    """
    tables = ("sentences", "tokens", "activations")
    sql = ", ".join(f"(SELECT [count(*), sum(hash({name}))] FROM {name})" for name in tables)
    try:
        store = saeml.open(url)
    except saeml.SaedbError as error:
        if "No store at" not in str(error):
            raise
        return None
    return store.sql(f"SELECT {sql}").fetchall()


@contextmanager
def watch_mirror(url, allowed_states, read_states):
    """Read `url` until the block has ended, and append each state to `read_states`."""
    is_done, start = Event(), len(read_states)

    def read_repeatedly():
        while not is_done.wait(0.05):
            read_states.append(read_commit(url))

    with ThreadPoolExecutor(1) as executor:
        reader = executor.submit(read_repeatedly)
        try:
            yield
        finally:
            is_done.set()
        reader.result()
    read_states.append(read_commit(url))
    assert all(state in allowed_states for state in read_states[start:]), url


def push_store(root, mirror):
    """Push, and check that the mirror has exactly the files of its manifest."""
    saeml.open(root).push(mirror.url, say=lambda _: None, progress=False)
    files = saeml.open(mirror.url).snapshot.manifest.list_files()
    assert set(filter(is_managed_path, mirror.list_files())) == {file.path for file in files}


def compute_fingerprint(root):
    store = saeml.open(root)
    store.verify()
    format_checksum = "count(*), sum(hash({}))".format
    queries = [
        f"SELECT {format_checksum('sentences')} FROM sentences",
        f"SELECT {format_checksum('labels')} FROM labels",
        f"SELECT {format_checksum('sae, sentence, position, feature, segment')} FROM activations",
    ]
    ((total,),) = store.sql("SELECT coalesce(sum(value), 0) FROM activations").fetchall()
    return [store.sql(query).fetchall() for query in queries], float(f"{total:.5g}")


def serve_commands():
    """Run a fork server with the imports preloaded, so that kills land in work, not start-up."""
    for name in ("annotations", "label_import", "push", "removal"):
        import_module(f"saeml.operations.{name}")
    for name in ("ingest.run.encoder", "ingest.run.pipeline", "schema.maintain.pull"):
        import_module(f"saeml_{name}")
    for name in ("s3fs", "saeml_schema.maintain.push.hub", "saeml_schema.maintain.push.s3"):
        import_module(name)

    # Low thresholds give small stores many shards, multi-level manifest trees and summaries.
    csr_block.TARGET_SHARD_ACTIVATIONS = 20_000
    manifest_tree.FAN_OUT = 4
    summary_builder.MIN_SUMMARY_ACTIVATIONS = 1
    for line in sys.stdin:
        delay, fatal_step, *arguments = line.rstrip("\n").split("\t")
        # Shared memory in which the child records its step count and the step of its last commit.
        steps = memoryview(mmap.mmap(-1, 8)).cast("i")
        if not (child_pid := os.fork()):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            sys.addaudithook(partial(count_step, steps, int(fatal_step)))
            if arguments[0] == "append":
                append_text(arguments[1], SENTENCES[-1])
                os._exit(0)
            try:
                main(arguments)
            except SystemExit as exit_error:
                os._exit(exit_error.code or 0)
        start = time.perf_counter()
        if float(delay):
            time.sleep(float(delay))
            os.kill(child_pid, signal.SIGKILL)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        print(exit_code, time.perf_counter() - start, *steps, flush=True)


def count_step(steps, fatal_step, event, arguments):
    is_file_step = event in ("os.rename", "os.remove") and _STEP_PATTERN.search(str(arguments[0]))
    if is_file_step or event == "socket.connect":  # the servers close each connection
        steps[0] += 1
        if event == "os.rename" and str(arguments[1]).endswith(f"{os.sep}manifest.json"):
            steps[1] = steps[0]
        if steps[0] == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)


def append_text(root, text):
    saeml.create(root).append([text], [[[1, 0, 2]]], sae="s")


def create_mirrors(directory, s3_filesystem, hub):
    def list_directory():
        return [path.relative_to(root).as_posix() for path in iter_store_files(root)]

    def list_bucket():
        s3_filesystem.invalidate_cache()
        return [key.removeprefix("lab/") for key in s3_filesystem.find("lab")]

    def clear_bucket():
        if paths := list_bucket():
            s3_filesystem.rm([f"lab/{path}" for path in paths])

    def clear_hub():
        hub.commits, hub.blobs, hub.lfs_filenames = {}, {}, {}

    root = directory / "mirror"
    hub.quotas = dict.fromkeys(hub.quotas, (10**9, 1))  # the reader would exhaust the real ones
    return {
        "a directory": Mirror(str(root), partial(shutil.rmtree, root, True), list_directory),
        "S3": Mirror("s3://lab", clear_bucket, list_bucket),
        "the Hub": Mirror(HUB_URL, clear_hub, hub.get_files),
    }


def prepare_cases(directory, run_command, mirrors):
    """Create the input stores and files. Return the store path under test and the cases by name."""
    factory, texts_path = TinyModelFactory(directory), directory / "texts.txt"
    store, full, half, two_saes, many_parts = (
        directory / name for name in ("store", "full", "half", "two_saes", "many_parts")
    )
    for root, count in ((half, 60), (full, len(SENTENCES))):
        texts_path.write_text("\n".join(SENTENCES[:count]), "utf-8")
        run_command(["ingest", root, texts_path, "--sae", factory.sae()])
    shutil.copytree(half, two_saes)
    run_command(["ingest", two_saes, texts_path, "--sae", f"second={factory.sae(layer=0)}"])
    (corrected_path := directory / "corrected" / texts_path.name).parent.mkdir()
    corrected_path.write_text("\n".join(["A new first line.", *SENTENCES[:10:-1]]), "utf-8")
    spans = """'[{"segment": "opening", "start": 0, "stop": 5}]'"""
    spans_path = directory / "spans.csv"
    saeml.open(full).sql(f"SELECT line, {spans} AS segments FROM sentences").save(spans_path)
    (labels_path := directory / "labels.csv").write_text("feature,label\n1,first\n")
    for text in SENTENCES[: tiered_compaction.FAN_IN - 1]:  # the next append fills a tier
        append_text(many_parts, text)
    pack, sae_option = saeml.open(full).pack(directory / "pack.zip"), ["--sae", factory.sae()]
    replace_options = ["--replace", "--source", texts_path.name]
    shutil.copytree(half, edited := directory / "edited")
    append_text(edited, SENTENCES[-1])
    run_command(["remove", edited, "--where", "line = 3", "--yes"])
    return store, {
        "push to a new directory": PushCase(None, half, mirrors["a directory"]),
        **{f"push to {name}": PushCase(half, edited, mirror) for name, mirror in mirrors.items()},
        "ingest": Case(None, ["ingest", store, texts_path, *sae_option], is_atomic=False),
        "replace": Case(full, ["ingest", store, corrected_path, *sae_option, *replace_options]),
        "annotate": Case(full, ["annotate", store, spans_path, "--on", "line"]),
        "remove sentences": Case(two_saes, ["remove", store, "--where", "line % 3 = 0", "--yes"]),
        "remove an SAE": Case(two_saes, ["remove", store, "--sae", "second", "--yes"]),
        "merge": Case(half, ["merge", store, two_saes, full]),
        "pull": Case(None, ["pull", pack, store], is_atomic=False),  # it first creates the store
        "compact": Case(many_parts, ["compact", store]),
        "tiered compaction": Case(many_parts, ["append", store]),
        "migration": Case(FORMAT_1_STORE, ["import", "labels", store, labels_path, "--layer", 2]),
    }


def iter_kills(run_command, command, reset, kill_count, rng, uninterrupted_run):
    """Reset, run and kill `command` `kill_count` times, and yield after each kill."""
    _, seconds, step_count, commit_step = uninterrupted_run
    while kill_count:
        reset()
        if kill_count % 2:
            run = run_command(command, delay=rng.uniform(0.1, 1) * seconds)
        else:
            # A remote push has no commit step, but its last five requests include the commit's.
            first_late_step = int(commit_step + 1 if commit_step else step_count - 4)
            first_step = min(first_late_step, int(step_count)) if kill_count % 4 == 2 else 1
            run = run_command(command, fatal_step=rng.randint(first_step, int(step_count)))
        if run[0] != -signal.SIGKILL:  # the command finished first, so retry with earlier kills
            assert run[0] == 0, command
            seconds, step_count = 0.8 * seconds, run[2]
            continue
        kill_count -= 1
        yield


def kill_push_repeatedly(case, run_command, kill_count, rng, read_states):
    """Kill the push `kill_count` times, and return how many of the kills followed its commit."""
    mirror, command = case.mirror, ["push", case.new_store, case.mirror.url]
    states = [case.old_store and read_commit(case.old_store), read_commit(case.new_store)]
    source_state, post_commit_kills = compute_fingerprint(case.new_store), 0

    def reset_mirror():
        mirror.clear()
        if case.old_store:
            push_store(case.old_store, mirror)

    def run_watched(*arguments, **options):
        with watch_mirror(mirror.url, states, read_states):
            return run_command(*arguments, **options)

    reset_mirror()
    uninterrupted_run = run_watched(command)
    assert uninterrupted_run[0] == 0, command
    for _ in iter_kills(run_watched, command, reset_mirror, kill_count, rng, uninterrupted_run):
        post_commit_kills += read_commit(mirror.url) == states[1]
        with watch_mirror(mirror.url, states, read_states):
            push_store(case.new_store, mirror)
        assert read_commit(mirror.url) == states[1], command
    assert compute_fingerprint(case.new_store) == source_state, command
    return post_commit_kills


def kill_repeatedly(name, case, store, mirror, run_command, kill_count, rng, read_states):
    """Kill the command `kill_count` times, and return how many of the kills followed a commit."""

    def reset_store():
        shutil.rmtree(store, ignore_errors=True)
        if case.initial_store:
            shutil.copytree(case.initial_store, store)

    def get_last_commit():
        return read_manifest(store).commit if (store / "manifest.json").exists() else -1

    reset_store()
    initial_state = case.initial_store and compute_fingerprint(store)
    first_commit = get_last_commit()
    uninterrupted_run = run_command(case.command)
    assert uninterrupted_run[0] == 0, name
    final_state, post_commit_kills = compute_fingerprint(store), 0
    if name == "tiered compaction":
        assert read_manifest(store).get_shards("s").n_parts == 1
    for _ in iter_kills(run_command, case.command, reset_store, kill_count, rng, uninterrupted_run):
        post_commit_kills += get_last_commit() > first_commit
        state = compute_fingerprint(store) if (store / "catalog.duckdb").exists() else None
        assert state in (initial_state, final_state) or not case.is_atomic, name
        if is_deletion := name.startswith(("remove", "replace")):
            mirror.clear()
            push_store(case.initial_store, mirror)
            states = [read_commit(case.initial_store), read_commit(store)]
            with watch_mirror(mirror.url, states, read_states):
                push_store(store, mirror)
            assert compute_fingerprint(mirror.url) == state, name
        # A repeated append would duplicate its row, and a repeated removal fails with no match.
        if not (state == final_state and case.command[0] == "append"):
            expected_exit_code = 1 if state == final_state and case.command[0] == "remove" else 0
            assert run_command(case.command)[0] == expected_exit_code, name
        assert compute_fingerprint(store) == final_state, name
        if is_deletion:
            file_count = len(list(iter_store_files(store)))
            assert file_count == len(read_manifest(store).list_files()), name
    return post_commit_kills


def run_crash_test(kill_count, prefixes):
    command = [sys.executable, __file__, "--serve"]
    os.environ["SAEDB_CACHE_MB"] = "0"  # a cached block could hide a missing file
    with (
        serve_s3() as s3_filesystem,
        serve_hub() as hub,
        Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True, bufsize=1) as server,
        tempfile.TemporaryDirectory() as directory,
    ):

        def run_command(arguments, delay=0, fatal_step=0):
            print(delay, fatal_step, *arguments, sep="\t", file=server.stdin)
            return tuple(map(float, server.stdout.readline().split()))

        mirrors = create_mirrors(Path(directory), s3_filesystem, hub)
        store, cases = prepare_cases(Path(directory), run_command, mirrors)
        names = [name for name in cases if name.startswith(tuple(prefixes))]
        rng, post_commit_total, read_states = random.Random(0), 0, []
        for index, name in enumerate(names):
            case, count = cases[name], len(range(index, kill_count, len(names)))
            arguments = run_command, count, rng, read_states
            if isinstance(case, PushCase):
                post_commit_kills = kill_push_repeatedly(case, *arguments)
            else:
                mirror = mirrors["a directory"]
                post_commit_kills = kill_repeatedly(name, case, store, mirror, *arguments)
            assert post_commit_kills or count < 10, f"{name} was never killed after a commit"
            print(f"{name}: {count} kills, {post_commit_kills} of them after a commit", flush=True)
            post_commit_total += post_commit_kills
    print(f"{kill_count} kills, {post_commit_total} after a commit: nothing lost or duplicated.")
    print(f"{len(read_states)} reads of a mirror: each saw one complete commit, or no store yet.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--only", nargs="+", default=[""], help="prefixes of the cases' names")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    serve_commands() if options.serve else run_crash_test(options.kills, options.only)
